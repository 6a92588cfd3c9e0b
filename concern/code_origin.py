"""Finding out whether a class or a source file belongs to the user, to labrig or to another library."""

import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

LABRIG_FOLDERS = [
    Path(__file__).parents[1] / package
    for package in ("labrig", "experiment", "structure", "data", "concern")
]
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
INSTALLATION_FOLDERS = {"site-packages", "dist-packages"}


def is_library_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Return `isinstance(value, module_name.class_name)`, without importing that optional library.

    If the library's module has not been imported, no instance of the class can exist.
    """
    cls = getattr(sys.modules.get(module_name), class_name, None)
    return isinstance(cls, type) and isinstance(value, cls)


@cache
def is_labrig_file(filename: str) -> bool:
    """Return whether the file belongs to one of labrig's packages."""
    return any(map(Path(filename).is_relative_to, LABRIG_FOLDERS))


@cache
def is_user_file(filename: str) -> bool:
    """Return whether a source file is outside the standard library, labrig and the installed packages."""
    path = Path(filename)
    if filename.startswith("<frozen") or path.is_relative_to(STANDARD_LIBRARY):
        return False
    return INSTALLATION_FOLDERS.isdisjoint(path.parts) and not is_labrig_file(filename)


def is_user_module(module: ModuleType | None) -> bool:
    """Return whether the module was loaded from a user's file, or is a notebook's `__main__`."""
    if filename := getattr(module, "__file__", None):
        return is_user_file(filename)
    return module is sys.modules["__main__"]


def is_user_class(cls: type) -> bool:
    """Return whether the class is defined in one of the user's files, or in a notebook."""
    return is_user_module(sys.modules.get(cls.__module__))


def is_labrig_class(cls: type) -> bool:
    """Return whether labrig itself defines the class. A user's subclass of a labrig class gives False."""
    return is_labrig_file(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
