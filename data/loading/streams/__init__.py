"""Streams, which are iterable datasets: reading, resuming, and splitting them among workers and processes."""
