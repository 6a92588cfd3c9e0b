"""Upgrading the files that earlier releases wrote, so that all other code sees only the current layouts."""
