"""Measurements, run from the checkout as `python -m benchmarks [NAME ...]`. See docs/figures.md."""
