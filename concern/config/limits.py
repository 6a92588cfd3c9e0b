"""Bounds on an experiment's size, far above what people write, so that a runaway file is refused quickly."""

FILE_BYTES = 2**20
VALUES = 50_000  # in all the files, and again once aliases, `base`, `${}` and `^name` are expanded
NESTING = 64  # also the length of a chain of `base` or `${}`
IMPORT_DEPTH = 32
TEXT_LENGTH = 2**22  # of all the text that `${}` puts together
MISTAKES = 100
