"""Processes that suit any task."""
