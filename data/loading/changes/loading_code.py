"""Finding the methods that may run while a sample is loaded, and the names that occur in their code."""

import dis
import inspect
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from concern.attributes import nested_code
from concern.code_origin import is_user_file

# A worker calls these methods to read a dataset, or to apply a transform or a collator.
LOADING_METHODS = (
    *("__getitem__", "__getitems__", "__iter__", "__next__", "__call__"),
    *("draw_sample", "draw_collated_batch", "set_epoch"),
)
# Code with one of these names may reach a module, or a variable, by a name that it computes.
MODULE_LOOKUPS = frozenset({"import_module", "__import__", "modules"})
VARIABLE_LOOKUPS = frozenset({"getattr", "attrgetter", "vars", "__dict__", "globals"})


@lru_cache(256)
def loading_methods(cls: type) -> list[FunctionType]:
    """Return the methods of a dataset's or a transform's class that may run while a sample is loaded.

    Those are `__getitem__` and the other `LOADING_METHODS`, and the user's methods that they call, however
    indirectly. The globals that these methods use are checked for changes.

    A method counts as called if its name occurs in the code of a caller. That may find more methods than
    really run, which only means that more variables are checked.
    """
    methods = []
    names = list(LOADING_METHODS)
    for name in names:  # The list grows as the loop meets further names.
        for base in cls.__mro__:
            method = function_behind(vars(base).get(name))
            if method is None:
                continue
            if name in LOADING_METHODS or is_user_file(method.__code__.co_filename):
                methods.append(method)
            names += [called for called in names_in(method) if called not in names]
    return methods


def methods_named(cls: type, names: Iterable[str]) -> list[FunctionType]:
    """Return the function of each of the named methods and properties that the class itself defines."""
    members = vars(cls)
    functions = (function_behind(members[name]) for name in names if name in members)
    return [function for function in functions if function is not None]


def is_user_function(function: FunctionType) -> bool:
    """Return whether a function is defined in the user's code, rather than in a library."""
    return is_user_file(function.__code__.co_filename)


def function_behind(member: Any) -> FunctionType | None:
    """Unwrap a method, a property or a decorated function to its plain function. Otherwise return None."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, FunctionType):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


@lru_cache(4096)
def imports_in(code: CodeType) -> set[str]:
    """Return the parts of the dotted name of each module that a function's code may import or look up.

    Those are the names in its `import` statements, and its strings if it names `import_module` or the like.
    """
    names: list[str] = []
    for part in nested_code(code):
        steps = dis.get_instructions(part)
        names += [step.argval for step in steps if step.opname in ("IMPORT_NAME", "IMPORT_FROM")]
        if not MODULE_LOOKUPS.isdisjoint(part.co_names):
            names += [constant for constant in part.co_consts if isinstance(constant, str)]
    return {word for name in names for word in name.split(".")}


def names_in(function: FunctionType) -> list[str]:
    """Return the names of the attributes and the globals that occur in a function's code, each once."""
    return list(dict.fromkeys(name for code in nested_code(function.__code__) for name in code.co_names))
