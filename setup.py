"""A shim for older tools; the metadata is in pyproject.toml."""

from setuptools import setup

setup()
