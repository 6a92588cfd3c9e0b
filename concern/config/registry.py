"""From a name in a file to a class."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from concern.config.compose import files_beside, is_file
from concern.config.mistakes import Report
from concern.config.modules import import_file, module_file
from concern.config.nodes import Origin, PythonObject, Scalar
from concern.config.python_reader import is_class_or_function
from concern.errors import suggest
from concern.extras import missing_library

ENTRY_POINTS = "labrig.components"
# In DB's files these name DB's own code, for which the built-ins stand.
DB_PACKAGES = {"experiment", "data", "data.processes", "structure.model", "decoders.seg_detector_loss"}

Component = Callable[..., Any]


@dataclass(frozen=True)
class Builtin:
    role: str
    module: str


def catalogue(packages: Iterable[str]) -> dict[str, Builtin]:
    """The `COMPONENTS` of these packages and of those directly inside them. No component is imported."""
    found: dict[str, Builtin] = {}
    for name in packages:
        inner = pkgutil.iter_modules(importlib.import_module(name).__path__, f"{name}.")
        for package in [name, *(one.name for one in inner if one.ispkg)]:
            for role, modules in getattr(importlib.import_module(package), "COMPONENTS", {}).items():
                for module, classes in modules.items():
                    found |= dict.fromkeys(classes, Builtin(role, f"{package}.{module}"))
    return found


def is_defined_in(value: Any, module: ModuleType) -> bool:
    return is_class_or_function(value) and f"{value.__module__}.".startswith(f"{module.__name__}.")


@contextmanager
def importing(name: Scalar) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while importing `{name.text}`, named at {name.origin}")
        if isinstance(error, ImportError) and (missing := missing_library(error.name or "")):
            error.add_note("; ".join(missing))
        raise


def import_if_present(name: str) -> ModuleType | None:
    if not all(map(str.isidentifier, name.split("."))):
        return None
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # the module is there, but something it imports is not


class Registry:
    """Looks in the user's packages, the latest first, then in entry points, then among the built-ins."""

    def __init__(self, builtins: dict[str, Builtin], recipes: dict[str, Path]) -> None:
        self.recipes = recipes  # which a file may import by name
        self.builtins = builtins
        self.packages: dict[str, ModuleType] = {}  # by the name that finds it from any folder
        self.files: list[Path] = []
        self.incomplete = False
        self.builtins_only = False  # for a file that must not make us import anything

    def add_package(self, name: Scalar, report: Report) -> None:
        text = name.text.replace("\\", "/")
        is_path = text.endswith(".py") or "/" in text
        if text in DB_PACKAGES or (text.split(".")[0] == "training" and not is_path):
            return
        place = name.origin.source.folder / text
        if is_path:
            candidates = [place / "__init__.py"]
            if text.endswith(".py"):
                candidates.append(place)
            file = next(filter(is_file, candidates), None)
        else:
            file = module_file(text, folders_for(name.origin))
        module = None
        with importing(name):
            if file:
                module = self.load(file)
            elif not is_path:
                module = import_if_present(text)
        if module:
            key = str(file.resolve()) if file else text
            self.packages = {key: module} | {other: m for other, m in self.packages.items() if other != key}
            return
        self.incomplete = True
        nearby = [one.name if is_path else one.stem for one in files_beside(place) if one.suffix == ".py"]
        problem = f"there is no Python file {place}" if is_path else f"there is no module `{text}`"
        fix = suggest(place.name, nearby, "install it, or give a `.py` file's path from this file's folder")
        report.add(name.origin, ("package",), *(missing_library(text) or (problem, fix)))

    def load(self, file: Path) -> ModuleType:
        if file.resolve() not in self.files:
            self.files.append(file.resolve())
        return import_file(file)

    @cached_property
    def entry_points(self) -> dict[str, Any]:
        # Installing a package changes its folder's time.
        sites = [Path(one) for one in sys.path if str(one).endswith("-packages")]
        return installed_components(
            tuple(sys.path), tuple(one.stat().st_mtime_ns for one in sites if one.exists())
        )

    def find(self, name: Scalar, home: str | None = None) -> Component | None:
        if self.builtins_only and name.text not in self.builtins:
            return None
        if isinstance(name, PythonObject):
            return name.value if is_class_or_function(name.value) else None
        with importing(name):
            found = self.find_dotted(name) if "." in name.text else self.find_plain(name.text, home)
        return found if is_class_or_function(found) else None

    def find_plain(self, name: str, home: str | None = None) -> Any:
        members = [(getattr(module, name, None), module) for module in self.packages.values()]
        for member, module in members:
            if is_defined_in(member, module):
                return member
        if name in self.entry_points:
            return self.entry_points[name].load()
        if name in self.builtins:
            return getattr(importlib.import_module(self.builtins[name].module), name)
        # What a package merely imports, such as torch's DataLoader, hides no built-in.
        at_home = [getattr(importlib.import_module(home), name, None)] if home else []
        return next(filter(is_class_or_function, [*at_home, *(member for member, _ in members)]), None)

    def find_dotted(self, name: Scalar) -> Any:
        owner, attribute = self.owner_of(name)
        return getattr(owner, attribute, None)

    def owner_of(self, name: Scalar) -> tuple[Any, str]:
        """The module that holds what is named, or the class if that is a method; and its own name."""
        outer, _, attribute = name.text.rpartition(".")
        if ":" not in attribute and outer.rpartition(":")[2].rpartition(".")[2][:1].isupper():
            class_name = Scalar(name.origin, outer)
            if inspect.isclass(owner := self.find(class_name)):
                if class_name.reading:
                    name.reading = f"{class_name.reading}.{attribute}"
                return owner, attribute
        return self.module_of(name)

    def module_of(self, name: Scalar) -> tuple[ModuleType | None, str]:
        """The module of `module.Class` or `file.py:Class`, and the class's own name."""
        place, colon, attribute = name.text.rpartition(":")
        file: Path | None
        if colon:
            file = name.origin.source.folder / place
            if not (place.endswith(".py") and is_file(file)):
                return None, attribute
        else:
            place, _, attribute = name.text.rpartition(".")
            file = module_file(place, folders_for(name.origin))
            if file is None:
                return import_if_present(place), attribute
        name.reading = f"{file.resolve()}:{attribute}"  # so the saved file finds it from any folder
        return self.load(file), attribute

    def role_of(self, component: Component) -> str | None:
        builtin = self.builtins.get(component.__name__)
        return builtin.role if builtin and builtin.module == component.__module__ else None

    def is_settings(self, cls: type) -> bool:
        return any(self.role_of(base) == "settings" for base in cls.__mro__)

    def own_components(self) -> dict[str, Component]:
        """The classes that the user's packages define."""
        return {
            name: member
            for module in reversed(self.packages.values())
            for name, member in vars(module).items()
            if is_defined_in(member, module) and inspect.isclass(member) and not name.startswith("_")
        }

    def all_components(self) -> dict[str, Component]:
        return {name: self.find_plain(name) for name in self.names(None, None)}

    def names(self, role: str | None, home: str | None) -> list[str]:
        """The names that could be meant in a slot of this role."""
        builtins = [name for name, builtin in self.builtins.items() if role in (None, builtin.role)]
        at_home = classes_of(importlib.import_module(home)) if home else []
        return [*self.own_components(), *self.entry_points, *builtins, *at_home]

    def names_beside(self, name: Scalar) -> list[str]:
        if self.builtins_only:
            return []
        owner, attribute = self.owner_of(name)
        members = [one for one in dir(owner) if not one.startswith("_")] if owner else []
        if not inspect.isclass(owner) and attribute[:1].isupper():
            members = [one for one in members if one[0].isupper()]
        return [name.text.removesuffix(attribute) + one for one in members]


def folders_for(origin: Origin) -> list[Path]:
    return [origin.source.folder, Path.cwd()]


def classes_of(module: ModuleType) -> list[str]:
    return [name for name, member in vars(module).items() if inspect.isclass(member) and name[0] != "_"]


@lru_cache(1)
def installed_components(*state_of_path: object) -> dict[str, Any]:
    """Reading every package's entry points is half of a check's time, and a sweep checks each point."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINTS)}
