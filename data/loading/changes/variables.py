"""Finding the class variables and module globals that a dataset reads, to check them for changes."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

from concern.attributes import FEW_ITEMS, global_names, is_dunder, nested_code, stored_attributes
from concern.code_origin import is_user_class, is_user_file, is_user_module
from concern.snapshots import is_constant, is_unmanaged_generator
from data.loading.changes.parts import Part, object_parts

# A worker calls these methods to read a dataset, or to apply a transform or a collator.
LOADING_METHODS = (
    *("__getitem__", "__getitems__", "__iter__", "__next__", "__call__"),
    *("draw_sample", "set_epoch"),
)


def variable_parts(objects: list[Any]) -> Iterator[Part]:
    """Yield the Parts that detect changes in the class variables and globals that a dataset may read.

    `objects` are the dataset and everything inside it, such as its transforms. If a hook changes one of these
    variables, the workers' copies become stale.
    """
    classes = list(dict.fromkeys(map(type, objects)))
    classes_with_bases = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    for cls in classes_with_bases:
        yield from class_parts(cls)
    functions = [value for value in objects if isinstance(value, FunctionType)]
    functions += [method for cls in classes for method in loading_methods(cls)]
    for namespace, names in used_globals(functions):
        yield from namespace_parts(namespace.get("__name__", "globals"), namespace, names)


def class_parts(cls: type) -> Iterator[Part]:
    """Yield the Parts that detect changes in the variables of one class, not including inherited ones.

    For a library's class, only immutable values are checked, since the others may be caches and registries.
    """
    variables = vars(cls)
    names = [name for name in variables if not is_dunder(name)]
    if is_user_class(cls):
        yield from namespace_parts(cls.__name__, variables, names)
    elif constants := [name for name in names if is_constant(variables[name])]:
        yield Part(cls.__name__, "global", None, partial(read_variables, variables, constants))


def namespace_parts(path: str, namespace: Mapping[str, Any], names: Iterable[str]) -> Iterator[Part]:
    """Yield the Parts that detect changes in the variables `names` of a class's or a module's namespace.

    One Part covers all the variables that hold data rather than code, and each random generator among them
    gets another for its state. `path` is the name of the class or module, for messages.
    """
    names = [name for name in names if is_data(namespace[name])]
    if names:
        yield Part(path, "global", None, partial(read_variables_and_fields, namespace, names))
    for name in names:
        if is_unmanaged_generator(namespace[name]):
            yield from object_parts(name, namespace[name])


def is_data(value: Any) -> bool:
    """Return whether a variable holds something other than code, a property, a module or a logger."""
    is_descriptor = hasattr(type(value), "__get__")
    return not (callable(value) or is_descriptor or isinstance(value, ModuleType | logging.Logger))


def read_variables(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: namespace.get(name) for name in names}


def read_variables_and_fields(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Return the current values of the named variables, to compare with later.

    For a small dict or object, each field is included as `name.field`, so that an in-place edit such as
    `CONFIG.size = 64` is detected too.
    """
    values = read_variables(namespace, names)
    for name in names:
        if not is_constant(value := values[name]):
            fields = value if isinstance(value, dict) else stored_attributes(value)
            if len(fields) <= FEW_ITEMS:
                values |= {f"{name}.{key}": field for key, field in fields.items()}
    return values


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


def function_behind(member: Any) -> FunctionType | None:
    """Unwrap a method, a property or a decorated function to its plain function. Otherwise return None."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, FunctionType):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


def names_in(function: FunctionType) -> list[str]:
    """Return the names of the attributes and the globals that occur in a function's code, each once."""
    return list(dict.fromkeys(name for code in nested_code(function.__code__) for name in code.co_names))


def used_globals(functions: list[FunctionType]) -> Iterable[tuple[dict[str, Any], list[str]]]:
    """Find the module globals that the functions use, and return `(module namespace, names)` per module.

    The search follows calls to other functions in the user's files. It also finds a variable that is read
    from another of the user's modules, as in `config.SIZE`.
    """
    used: dict[int, tuple[dict[str, Any], list[str]]] = {}
    functions = list(dict.fromkeys(functions))
    for function in functions:  # The list grows as the loop meets further functions.
        for namespace, name in globals_of(function):
            _, names = used.setdefault(id(namespace), (namespace, []))
            if name in names:
                continue
            names.append(name)
            called = function_behind(namespace[name])
            if called and is_user_file(called.__code__.co_filename):
                functions.append(called)
    return used.values()


def globals_of(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield `(module namespace, name)` for each global that the function uses, without following calls.

    For a user's module that the function refers to, as in `config.SIZE`, the member `SIZE` is yielded too.
    """
    for name in global_names(function):
        yield function.__globals__, name
        value = function.__globals__[name]
        if isinstance(value, ModuleType) and is_user_module(value):
            yield from ((vars(value), member) for member in names_in(function) if member in vars(value))
