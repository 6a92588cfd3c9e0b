"""Scoring a model on loaders, for validation, the final evaluation and `labrig eval`."""
