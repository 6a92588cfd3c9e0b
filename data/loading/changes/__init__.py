"""Noticing that a dataset has changed, so that no worker goes on with an outdated copy of it.

`snapshot.py` is the entry point. The other files find the parts of a dataset that a snapshot compares.
"""
