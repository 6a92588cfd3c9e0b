"""Data processes that suit any task. A data process is a transform: it takes a sample and returns it."""
