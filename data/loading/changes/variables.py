"""The variables of classes and modules that loading a sample may read."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

from concern.attributes import FEW_ITEMS, global_names, is_dunder, nested_code, stored_attributes
from concern.code_origin import is_user_class, is_user_file, is_user_module
from concern.snapshots import is_constant, is_own_generator
from data.loading.changes.parts import Part, object_parts

# A worker calls these methods to read a dataset, or to apply a transform or a collator.
LOADING_METHODS = (
    *("__getitem__", "__getitems__", "__iter__", "__next__", "__call__"),
    *("draw_sample", "set_epoch"),
)


def variable_parts(objects: list[Any]) -> Iterator[Part]:
    """Yield the parts for the variables of the objects' classes, and for the globals that their code uses."""
    classes = list(dict.fromkeys(map(type, objects)))
    classes_with_bases = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    for cls in classes_with_bases:
        yield from class_parts(cls)
    functions = [value for value in objects if isinstance(value, FunctionType)]
    functions += [method for cls in classes for method in loading_methods(cls)]
    for namespace, names in used_globals(functions):
        yield from namespace_parts(namespace.get("__name__", "globals"), namespace, names)


def class_parts(cls: type) -> Iterator[Part]:
    """Yield the parts for the variables of one class, without those of its bases.

    Of a library's class only the constants count, since it may keep caches and registries in the others.
    """
    variables = vars(cls)
    names = [name for name in variables if not is_dunder(name)]
    if is_user_class(cls):
        yield from namespace_parts(cls.__name__, variables, names)
    elif constants := [name for name in names if is_constant(variables[name])]:
        yield Part(cls.__name__, "global", None, partial(read_variables, variables, constants))


def namespace_parts(path: str, namespace: Mapping[str, Any], names: Iterable[str]) -> Iterator[Part]:
    """Yield a part for those of the named variables that hold data, and one for each generator among them."""
    names = [name for name in names if is_data(namespace[name])]
    if names:
        yield Part(path, "global", None, partial(read_variables_and_fields, namespace, names))
    for name in names:
        if is_own_generator(namespace[name]):
            yield from object_parts(name, namespace[name])


def is_data(value: Any) -> bool:
    """Return whether a variable holds something other than code, a property, a module or a logger."""
    is_descriptor = hasattr(type(value), "__get__")
    return not (callable(value) or is_descriptor or isinstance(value, ModuleType | logging.Logger))


def read_variables(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: namespace.get(name) for name in names}


def read_variables_and_fields(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Return the named variables, and the fields of each that is a small dict or object, as `name.field`."""
    values = read_variables(namespace, names)
    for name in names:
        if not is_constant(value := values[name]):
            fields = value if isinstance(value, dict) else stored_attributes(value)
            if len(fields) <= FEW_ITEMS:
                values |= {f"{name}.{key}": field for key, field in fields.items()}
    return values


@lru_cache(256)
def loading_methods(cls: type) -> list[FunctionType]:
    """Return the class's `LOADING_METHODS`, and the user's methods that those may call, however indirectly.

    A method counts as called if its name occurs in the code of a caller. That may find more methods than
    really run, which only makes a snapshot compare more variables.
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
    """Return the function that a method or a property runs, or None for any other member of a class."""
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
    """Return each module's variables, with the names of those among them that the functions use.

    A function of the user's that one of them calls counts too. So does a variable that one of them reads
    from another module of the user's, as in `config.SIZE`.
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
    """Yield the namespace and the name of each variable of a module that the function's own code uses."""
    for name in global_names(function):
        yield function.__globals__, name
        value = function.__globals__[name]
        if isinstance(value, ModuleType) and is_user_module(value):
            yield from ((vars(value), member) for member in names_in(function) if member in vars(value))
