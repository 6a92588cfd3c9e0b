"""Recognising another library's classes without importing the library."""

import sys
from typing import Any


def imported_member(module: str, name: str) -> Any:
    """Return the attribute `name` of a module, or None if nothing has imported that module yet.

    This allows type checks without a slow import: if a class's module has not been imported, no instance or
    subclass of that class can exist.
    """
    return getattr(sys.modules.get(module), name, None)


def derives_from(cls: Any, module: str, name: str) -> bool:
    """Return whether `cls` is the class `name` of `module`, or a subclass of it."""
    return imported_member(module, name) in getattr(cls, "__mro__", ())


def is_from_torch(definition: Any) -> bool:
    """Return whether a class or function is defined by torch itself."""
    return definition.__module__.partition(".")[0] == "torch"
