"""Saving and resuming. A save goes from checkpointer.py (when, and what) to file.py (how)."""
