"""Finding the class variables and module globals that a dataset reads, to check them for changes."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from concern.attributes import FEW_ITEMS, PathAndValue, global_names, is_dunder, stored_attributes
from concern.code_origin import is_user_class, is_user_file, is_user_module
from concern.snapshots import is_constant, is_unmanaged_generator
from data.loading.changes.loading_code import (
    VARIABLE_LOOKUPS,
    function_behind,
    imports_in,
    is_user_function,
    loading_methods,
    methods_named,
    names_in,
)
from data.loading.changes.parts import CONTAINER_TYPES, Part, object_parts, values_of

CONSTRUCTOR_METHODS = ("__init__", "__post_init__")

Walk = Callable[[list[PathAndValue]], Iterator[PathAndValue]]


class VariableSearch:
    """A search for the class variables and globals that loading may read, and for the objects inside them.

    A variable may hold an object or a class whose methods read further variables, so the search goes on until
    it finds nothing new. It follows only the variables of the user's classes and modules.

    A method or a module's member counts as used if its name occurs in code that may run. That may find more
    than loading really uses, which only means that more variables are checked.

    Args:
        objects: The dataset and everything inside it, such as its transforms.
        walk: Given `(path, value)` for some variables, yields the objects in them that were not met before.
    """

    def __init__(self, objects: list[Any], walk: Walk) -> None:
        """Find the class variables and globals that `objects`, a dataset and its members, may read."""
        self.objects: list[PathAndValue] = []  # These are the objects that only a variable leads to.
        self.classes: dict[type, None] = {}
        self.instantiated_classes: set[type] = set()
        self.dataset_classes = {base for value in objects for base in type(value).__mro__}
        self.modules: dict[ModuleType, None] = {}
        self.functions: set[FunctionType] = set()
        self.used_names: dict[str, None] = {}
        self.globals: dict[int, tuple[dict[str, Any], list[str]]] = {}
        self.unvisited: list[PathAndValue] = []
        self.variables: dict[str, Any] = {}  # These are the user's variables that hold data, by path.
        self.imported_names: set[str] = set()  # These are the modules that are imported inside functions.
        self.computes_names = False  # If this is set, any variable of the modules may be read.
        for value in objects:
            self.add_class(type(value))
            self.add_object(value)
        while True:
            counts_before = len(self.functions), len(self.classes), len(self.modules)
            self.follow_used_names()
            counts = len(self.functions), len(self.classes), len(self.modules)
            if counts == counts_before and not self.unvisited:
                break
            variables, self.unvisited = self.unvisited, []
            for path, value in walk(variables):
                self.objects.append((path, value))
                self.add_object(value)

    def parts(self) -> Iterator[Part]:
        """Yield change detectors (Parts) that notice when a found class variable or global is reassigned."""
        for cls in self.classes:
            variables = vars(cls)
            if is_user_class(cls):
                # All variables are compared, since a new one may hide a variable of a base class.
                yield Part(cls.__name__, "global", None, variables.copy)  # type: ignore[attr-defined]
            elif cls in self.dataset_classes:
                # Only constants are compared, since a library's other variables may be caches and registries.
                names = [name for name in variables if not is_dunder(name) and is_constant(variables[name])]
                if names:
                    yield Part(cls.__name__, "global", None, partial(read_variables, variables, names))
        for namespace, names in self.globals.values():
            yield from module_parts(namespace, names)
        if self.computes_names:  # A new variable may replace the default of a `getattr`.
            yield from (Part(module.__name__, "global", None, vars(module).copy) for module in self.modules)
        if self.imported_names:  # A worker imports its own copy of a module that is not imported yet.
            yield Part("sys.modules", "global", None, ImportedModules(self.imported_names))

    def add_object(self, value: Any) -> None:
        """Extend the search for variables that a dataset reads to the code that this object refers to.

        That is the object itself if it is a function, and the user's classes and modules among its type, its
        attributes and its items, as in `self.cfg = CFG`.
        """
        if isinstance(value, FunctionType):
            self.add_function(value)
        self.instantiated_classes.add(type(value))
        members = [type(value), *stored_attributes(value).values()]
        if isinstance(value, CONTAINER_TYPES) and len(value) <= FEW_ITEMS:
            members += values_of(value)
        for member in members:
            self.add_class_or_module(member)

    def add_class_or_module(self, value: Any) -> None:
        """Include a value in the search for a dataset's variables, if it is a user's class or module."""
        if isinstance(value, type) and is_user_class(value):
            self.add_class(value)
        elif isinstance(value, ModuleType) and is_user_module(value):
            self.modules[value] = None

    def add_class(self, cls: type) -> None:
        """Add a class and its bases to those checked for changes, and queue the user's class variables."""
        for base in cls.__mro__:
            if base in self.classes:
                continue
            self.classes[base] = None
            # An Enum's variables are its members and the caches of the enum module.
            if is_user_class(base) and not issubclass(base, Enum):
                for name, value in list(vars(base).items()):
                    if not is_dunder(name):
                        self.add_variable(f"{base.__name__}.{name}", value)

    def add_function(self, function: FunctionType) -> None:
        """Record a function that may run while a sample is loaded, so that its globals are checked."""
        if function in self.functions:
            return
        self.functions.add(function)
        self.used_names |= {name: None for name in names_in(function) if not is_dunder(name)}
        for name in global_names(function):
            self.add_global(function.__globals__, name)
        if is_user_function(function):
            self.add_lookups(function)

    def add_lookups(self, function: FunctionType) -> None:
        """Extend the search to the modules that a user's function imports, or reads by computed names."""
        names = names_in(function)
        self.computes_names |= not VARIABLE_LOOKUPS.isdisjoint(names)
        if "globals" in names or {"modules", "__name__"} <= {*names}:
            self.add_class_or_module(sys.modules.get(function.__module__))
        if new_names := imports_in(function.__code__) - self.imported_names:
            self.imported_names |= new_names
            self.modules |= dict.fromkeys(ImportedModules(new_names)().values())

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        """Record that loading may read the global `name` of a module, so that it is checked for changes.

        If it is the user's function, or is in the user's module, its value is searched too.
        """
        _, names = self.globals.setdefault(id(namespace), (namespace, []))
        if name in names:
            return
        names.append(name)
        function = function_behind(namespace[name])
        if function and is_user_function(function):
            self.add_function(function)
        if is_user_namespace(namespace):
            self.add_variable(name, namespace[name])

    def add_variable(self, path: str, value: Any) -> None:
        """Queue the value of a class variable or a global, to be searched for objects that may change."""
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        if is_data(value):
            self.variables[path] = value
        if isinstance(value, type | ModuleType):
            self.add_class_or_module(value)
        elif isinstance(value, FunctionType):
            # A method that calls `super()` has its class in its closure, which is not data.
            if is_user_function(value) and set(value.__code__.co_freevars) - {"__class__"}:
                self.unvisited.append((path, value))
        elif not (is_constant(value) or isinstance(value, property | logging.Logger)):
            self.unvisited.append((path, value))

    def follow_used_names(self) -> None:
        """Extend the search for variables to the methods and module members that loading code may use.

        They are those of the classes and modules found so far whose names occur in the code found so far.
        """
        for cls in list(self.classes):
            for method in loading_methods(cls):
                self.add_function(method)
            names = list(self.used_names)
            # A class that has no instance yet may get one for each sample.
            if not any(cls in known.__mro__ for known in self.instantiated_classes):
                names += CONSTRUCTOR_METHODS
            for method in filter(is_user_function, methods_named(cls, names)):
                self.add_function(method)
        for module in list(self.modules):
            for name in list(vars(module)):
                if name in self.used_names or (self.computes_names and not is_dunder(name)):
                    self.add_global(vars(module), name)


class ImportedModules:
    """A function that returns the user's imported modules whose names end in one of `names`, by name."""

    def __init__(self, names: set[str]) -> None:
        self.names = names
        self.module_count = 0
        self.modules: dict[str, ModuleType] = {}

    def __call__(self) -> dict[str, ModuleType]:
        """Return the modules. This runs for each batch, so it searches only after an import."""
        if len(sys.modules) != self.module_count:
            self.module_count = len(sys.modules)
            self.modules = {
                name: module
                for name, module in sys.modules.copy().items()
                if name.rpartition(".")[2] in self.names and is_user_module(module)
            }
        return self.modules


def is_user_namespace(namespace: Mapping[str, Any]) -> bool:
    """Return whether the globals are those of a user's file, or of a notebook, which has no file."""
    return is_user_file(namespace.get("__file__") or "")


def module_parts(namespace: Mapping[str, Any], names: list[str]) -> Iterator[Part]:
    """Yield change detectors (Parts) for the globals `names` of a module, which a dataset reads.

    The objects in a library's variables are not walked. So for those, the Parts also cover the fields of a
    small object and the state of a random generator.
    """
    path = namespace.get("__name__", "globals")
    if is_user_namespace(namespace):
        if names := [name for name in names if not isinstance(namespace[name], ModuleType)]:
            yield Part(path, "global", None, partial(read_variables, namespace, names))
        return
    if names := [name for name in names if is_data(namespace[name])]:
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
