"""Bounds on an experiment's size, far above what people write, so that a runaway file is refused quickly."""

FILE_BYTES = 2**20
# This limits the values in all files together, both before and after aliases, `base`, `${}` and `^name` are
# expanded.
VALUES = 50_000
NESTING = 64  # This also limits the length of a chain of `base` or `${}`.
IMPORT_DEPTH = 32
TEXT_LENGTH = 2**22  # This limits all the text that `${}` puts together.
MISTAKES = 100
