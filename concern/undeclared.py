"""The error for a fact that labrig would otherwise have to guess."""

from concern.errors import InputError


class UndeclaredError(InputError):
    """A fact that decides a result was not declared and cannot be observed. The message names its key."""
