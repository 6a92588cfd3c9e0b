"""Data processes that suit any task. A data process takes a sample and returns it changed."""
