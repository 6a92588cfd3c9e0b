"""Telling where a class or a file of code comes from: the user, labrig or another library."""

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
    """Return whether the value is an instance of a class of an optional library, without importing that.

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
    """Return whether a file of code belongs neither to Python, nor to labrig, nor to an installed package."""
    path = Path(filename)
    if filename.startswith("<frozen") or path.is_relative_to(STANDARD_LIBRARY):
        return False
    return INSTALLATION_FOLDERS.isdisjoint(path.parts) and not is_labrig_file(filename)


def is_user_module(module: ModuleType | None) -> bool:
    """Return whether the module was loaded from a file of the user's, or is that of a notebook's cells."""
    if filename := getattr(module, "__file__", None):
        return is_user_file(filename)
    return module is sys.modules["__main__"]


def is_user_class(cls: type) -> bool:
    """Return whether the class is defined in a file of the user's, or in a notebook."""
    return is_user_module(sys.modules.get(cls.__module__))


def is_labrig_class(cls: type) -> bool:
    """Return whether labrig itself defines the class, which is not so for a user's subclass."""
    return is_labrig_file(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
