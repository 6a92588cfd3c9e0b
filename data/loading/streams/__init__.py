"""Iterable datasets: reading them, resuming them, and splitting them among workers and processes."""
