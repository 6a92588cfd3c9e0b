"""Finding the class or function that a name in an experiment file refers to."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from concern.config.compose import is_file, sibling_files
from concern.config.entry_points import COMPONENTS_GROUP, installed_entry_points
from concern.config.mistakes import Report
from concern.config.modules import forget_if_edited, import_file, import_root, module_file
from concern.config.nodes import Origin, PythonObject, Scalar
from concern.config.python_reader import is_class_or_function
from concern.config.saved_code import SavedCode
from concern.errors import suggest
from concern.extras import missing_library
from concern.files import display_path

# Files from DB (the DBNet authors' project) list these modules of DB. labrig's built-ins replace them.
DB_PACKAGES = {"experiment", "data", "data.processes", "structure.model", "decoders.seg_detector_loss"}
# For some arguments, a class from one of these modules may be named without its module. See `Role.home`.
HOME_MODULES = ("torch.optim", "torch.optim.lr_scheduler", "torch.nn", "torch.utils.data")

Component = Callable[..., Any]


@dataclass(frozen=True)
class Builtin:
    """The role of one of labrig's own components, and the module that defines it."""

    role: str
    module: str


def catalogue(packages: Iterable[str]) -> dict[str, Builtin]:
    """Return the built-ins that these packages, and the packages directly inside them, list in `COMPONENTS`.

    No component is imported.
    """
    builtins: dict[str, Builtin] = {}
    for name in packages:
        submodules = pkgutil.iter_modules(importlib.import_module(name).__path__, f"{name}.")
        for package in [name, *(submodule.name for submodule in submodules if submodule.ispkg)]:
            for role, modules in getattr(importlib.import_module(package), "COMPONENTS", {}).items():
                for module, classes in modules.items():
                    builtins |= dict.fromkeys(classes, Builtin(role, f"{package}.{module}"))
    return builtins


def is_defined_in(value: Any, module: ModuleType) -> bool:
    """Return whether `value` is a class or function that `module`, or a module inside it, defines."""
    return is_class_or_function(value) and f"{value.__module__}.".startswith(f"{module.__name__}.")


@contextmanager
def noting_import_errors(name: Scalar) -> Iterator[None]:
    """Add a note to any error from the block, with the `name` being imported and where it was written."""
    try:
        yield
    except Exception as error:
        error.add_note(f"while importing `{name.text}`, named at {name.origin}")
        if isinstance(error, ImportError) and (advice := missing_library(error.name or "")):
            error.add_note("; ".join(advice))
        raise


def import_if_present(name: str, saved_code: SavedCode | None = None) -> ModuleType | None:
    """Import and return the module `name`, or return None if there is no such module.

    If a run's `saved_code` has the module, that version is imported.
    """
    if not all(map(str.isidentifier, name.split("."))):
        return None
    try:
        return (saved_code or importlib).import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # The module is there, but something that it imports is not.


class Registry:
    """The components that an experiment can name.

    A name is looked up in the user's packages, the latest first, then in entry points, then among the
    built-ins. Failing those, it may be the name of a task, such as `classification`.

    Args:
        recipes: The shipped experiment files, which a file may import by name.
        task_names: Returns the names of the built-in and the installed tasks.
        load_task: Imports and returns the class of the task with one of those names.
    """

    def __init__(
        self,
        builtins: dict[str, Builtin],
        recipes: dict[str, Path],
        task_names: Callable[[], list[str]],
        load_task: Callable[[str], Component],
    ) -> None:
        self.recipes = recipes
        self.builtins = builtins
        self.task_names = task_names
        self.load_task = load_task
        self.packages: dict[str, ModuleType] = {}  # The keys are absolute paths or installed modules' names.
        self.files: list[Path] = []  # These are the user's Python files that have been imported.
        self.is_incomplete = False  # If a package is missing, an unknown class may be in it.
        self.builtins_only = False  # This is set when a config must not cause any other code to be imported.
        self.saved_code: SavedCode | None = None  # A run's copies are imported in place of the user's files.

    def add_package(self, name: Scalar, report: Report) -> None:
        """Import the file, folder or module that a `package` entry names, so that its classes can be found.

        If there is no such thing, a mistake is added to `report`.
        """
        text = name.text.replace("\\", "/")
        is_path = text.endswith(".py") or "/" in text
        if not is_path and is_db_package(name, report):
            return
        path = name.origin.source.folder / text
        if is_path:
            candidates = [path / "__init__.py"]
            if text.endswith(".py"):
                candidates.append(path)
            file = next(filter(self.has_file, candidates), None)
        else:
            file = module_file(text, search_folders(name.origin))
        module = None
        with noting_import_errors(name):
            if file:
                module = self.load_file(file)
            elif not is_path:
                module = import_if_present(text, self.saved_code)
        if module:
            key = str(file.resolve()) if file else text
            earlier_packages = {
                other_key: package for other_key, package in self.packages.items() if other_key != key
            }
            self.packages = {key: module} | earlier_packages
            return
        self.is_incomplete = True
        python_files = [sibling for sibling in sibling_files(path) if sibling.suffix == ".py"]
        nearby_names = [sibling.name if is_path else sibling.stem for sibling in python_files]
        problem = f"there is no Python file {path}" if is_path else f"there is no module `{text}`"
        fix = suggest(
            path.name, nearby_names, "install it, or give a `.py` file's path from this file's folder"
        )
        report.add(name.origin, ("package",), *(missing_library(text) or (problem, fix)))

    def has_file(self, file: Path) -> bool:
        """Return whether one of the user's Python files exists, on disk or in the code that a run saved."""
        return is_file(file) or bool(self.saved_code and self.saved_code.name_of(file))

    def load_file(self, file: Path) -> ModuleType:
        """Import one of the user's Python files, or its saved copy, and record it among `files`."""
        file = file.resolve()
        is_new = file not in self.files
        if is_new:
            self.files.append(file)
        if self.saved_code and (name := self.saved_code.name_of(file)):
            return self.saved_code.import_file(name)
        if is_new:
            forget_if_edited(import_root(file)[0])
        return import_file(file)

    @cached_property
    def entry_points(self) -> dict[str, Any]:
        """The entry points of installed packages in the group `labrig.components`, by name."""
        return installed_entry_points(COMPONENTS_GROUP)

    def find(self, name: Scalar, home: str | None = None) -> Component | None:
        """Return the class or function that `name` refers to, or None if there is none.

        A task's name, such as `classification`, refers to the task's class, unless a class or a function has
        that name itself.

        Args:
            home: A module, such as `torch.optim`, whose classes may be named without the module prefix.
        """
        component = self.find_by_class_name(name, home)
        if component is None and name.text in self.task_names():
            return self.load_task(name.text)
        return component

    def find_by_class_name(self, name: Scalar, home: str | None = None) -> Component | None:
        """Return the class or function called `name`, or None. Unlike `find`, this ignores tasks' names."""
        if self.builtins_only and name.text not in self.builtins:
            return None
        if isinstance(name, PythonObject):
            return name.value if is_class_or_function(name.value) else None
        with noting_import_errors(name):
            component = self.find_dotted(name) if "." in name.text else self.find_plain(name.text, home)
        return component if is_class_or_function(component) else None

    def find_added_since(self, name: Scalar) -> Component | None:
        """Look for a class or function in the present version of the files that a run saved, or return None.

        A run can thus be scored with a dataset or a metric that was written after it was trained.
        """
        if self.saved_code is None:
            return None
        today = Registry(self.builtins, self.recipes, self.task_names, self.load_task)
        for key, module in self.packages.items():
            file = Path(getattr(module, "__file__", None) or "")
            if self.saved_code.name_of(file) and is_file(file):
                today.packages[key] = today.load_file(file)
        return today.find_by_class_name(name)

    def find_plain(self, name: str, home: str | None = None) -> Any:
        """Return the component for a name without dots, or None if there is none.

        The order is: what the user's packages define, entry points, built-ins, the module `home` (such as
        `torch.optim`), and last what the user's packages only import.
        """
        members = [(getattr(module, name, None), module) for module in self.packages.values()]
        for member, module in members:
            if is_defined_in(member, module):
                return member
        if name in self.entry_points:
            return self.entry_points[name].load()
        if name in self.builtins:
            return getattr(importlib.import_module(self.builtins[name].module), name)
        # What a package merely imports, such as torch's DataLoader, must not shadow a built-in.
        candidates = [member for member, _ in members]
        if home:
            candidates.insert(0, getattr(importlib.import_module(home), name, None))
        return next(filter(is_class_or_function, candidates), None)

    def find_dotted(self, name: Scalar) -> Any:
        """Return what a name such as `torch.nn.Linear` or `nets.py:Net` refers to, or None."""
        owner, attribute = self.owner_of(name)
        return getattr(owner, attribute, None)

    def owner_of(self, name: Scalar) -> tuple[Any, str]:
        """Split a dotted name into its owner, an imported module or class, and the name of the attribute.

        The owner is a class for a name such as `AutoModel.from_pretrained`, and None if nothing is found.
        """
        owner_text, _, attribute = name.text.rpartition(".")
        if ":" in attribute:  # The name is `file.py:Class`.
            return self.module_of(name)
        if owner_text.isidentifier():
            owner = self.find_plain(owner_text)
            if inspect.isclass(owner) and hasattr(owner, attribute):
                return owner, attribute
        if ":" not in owner_text:
            module, _ = self.module_of(name)
            # A package may export a class under the name of the module that defines the class.
            namesake = getattr(module, owner_text.rpartition(".")[2], None)
            if module is not None and (hasattr(module, attribute) or not inspect.isclass(namesake)):
                return module, attribute
        class_name = Scalar(name.origin, owner_text)
        owner = self.find_by_class_name(class_name)
        if not inspect.isclass(owner):
            return self.module_of(name)
        name.checked_value = f"{class_name.checked_value}.{attribute}" if class_name.checked_value else None
        return owner, attribute

    def module_of(self, name: Scalar) -> tuple[ModuleType | None, str]:
        """Import the module of `module.Class` or `file.py:Class`, and return it with the class's name.

        The module is None if it does not exist. For a user's file, `name.checked_value` is set to
        `/absolute/file.py:Class`, which is what config.yaml saves.
        """
        location, colon, attribute = name.text.rpartition(":")
        file: Path | None
        if colon:
            file = name.origin.source.folder / location
            if not (location.endswith(".py") and self.has_file(file)):
                return None, attribute
        else:
            location, _, attribute = name.text.rpartition(".")
            file = module_file(location, search_folders(name.origin))
            if file is None:
                return import_if_present(location, self.saved_code), attribute
        name.checked_value = f"{file.resolve()}:{attribute}"  # The saved file then works from any folder.
        return self.load_file(file), attribute

    def is_same_class(self, first: Scalar, second: Scalar) -> bool:
        """Return whether two names, such as `SGD` and `torch.optim.SGD`, refer to the same class.

        If either name cannot be found, they count as the same if one is a dotted suffix of the other.
        """
        first_classes = self.possible_classes(first)
        second_classes = self.possible_classes(second)
        if first_classes and second_classes:
            return any(component in second_classes for component in first_classes)
        shorter, longer = sorted((first.text, second.text), key=len)
        return f".{longer}".endswith(f".{shorter}")

    def possible_classes(self, name: Scalar) -> list[Component]:
        """Return every component that `name` could refer to, trying each of HOME_MODULES as its module."""
        components = []
        with suppress(Exception):  # The user may be overriding a class because it fails to import.
            for home in (None, *HOME_MODULES):
                if component := self.find(replace(name), home):
                    components.append(component)
        return components

    def role_of(self, component: Component) -> str | None:
        """Return the role of a built-in component, such as "dataset", or None if it is not a built-in."""
        builtin = self.builtins.get(component.__name__)
        return builtin.role if builtin and builtin.module == component.__module__ else None

    def is_settings(self, cls: type) -> bool:
        """Return whether `cls`, or one of its base classes, declares a section of the experiment file."""
        return any(self.role_of(base) == "settings" for base in cls.__mro__)

    def derives_from_builtin(self, component: Component) -> bool:
        """Return whether `component` is a built-in class or a subclass of one."""
        return inspect.isclass(component) and any(self.role_of(base) for base in component.__mro__)

    def user_components(self) -> dict[str, Component]:
        """Return the public classes that the user's packages define, by name."""
        return {
            name: member
            for module in reversed(self.packages.values())
            for name, member in vars(module).items()
            if is_defined_in(member, module) and inspect.isclass(member) and not name.startswith("_")
        }

    def all_components(self) -> dict[str, Component]:
        """Import and return every component that a name without dots can find, by name."""
        return {name: self.find_plain(name) for name in self.names(None, None)}

    def names(self, role: str | None, home: str | None) -> list[str]:
        """Return the component names that could be suggested for a misspelt class name.

        Args:
            role: Include only the built-ins of this role, such as "dataset". None includes them all.
            home: Also include the classes of this module, such as `torch.optim`.
        """
        builtins = [name for name, builtin in self.builtins.items() if role in (None, builtin.role)]
        home_classes = classes_of(importlib.import_module(home)) if home else []
        task_names = self.task_names() if role == "task" else []
        return [*self.user_components(), *self.entry_points, *builtins, *home_classes, *task_names]

    def sibling_names(self, name: Scalar) -> list[str]:
        """Return the dotted names of the public members of the module or class that should contain `name`.

        They are the suggestions for a misspelt name such as `torch.nn.Linaer`.
        """
        if self.builtins_only:
            return []
        owner, attribute = self.owner_of(name)
        members = [member for member in dir(owner) if not member.startswith("_")] if owner else []
        if not inspect.isclass(owner) and attribute[:1].isupper():
            members = [member for member in members if member[0].isupper()]
        return [name.text.removesuffix(attribute) + member for member in members]


def is_db_package(name: Scalar, report: Report) -> bool:
    """Return whether a `package` entry names a module of DB, the DBNet authors' project.

    Such a module is not imported, since labrig's built-ins replace it. DB's `data` and `training` are
    folders, so a user's `data.py` or `training.py` does not count. If any other file of the user's is skipped
    because it has a DB name, a warning is added to `report`, except in a checkout of DB or of labrig.
    """
    if name.text not in DB_PACKAGES and name.text.partition(".")[0] != "training":
        return False
    folders = search_folders(name.origin)
    file = module_file(name.text, folders)
    if file is None:
        return True
    if name.text in ("data", "training") and file.name != "__init__.py":
        return False
    if module_file("concern.config", folders) is None:
        problem = (
            f"`{name.text}` is one of DB's module names, so it means the built-ins and not "
            f"{display_path(file)}"
        )
        report.warn(name.origin, ("package",), problem, "to load that file, give its path")
    return True


def search_folders(origin: Origin) -> list[Path]:
    """Return the folders to search for a user's module: the experiment file's, then the working directory."""
    return [origin.source.folder, Path.cwd()]


def classes_of(module: ModuleType) -> list[str]:
    """Return the names of the public classes in `module`."""
    return [
        name for name, member in vars(module).items() if inspect.isclass(member) and not name.startswith("_")
    ]
