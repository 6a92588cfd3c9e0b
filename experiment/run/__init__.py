"""The record of a run: its folder, its progress, its metrics and the console."""
