"""Brings what earlier releases stored to its present layout, so that no other code knows an older one."""
