"""Saving and resuming. state.py says what is saved, checkpointer.py when, and file.py how."""
