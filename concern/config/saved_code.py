"""Importing the copy of the user's code that a run saved, alongside any other version of the same modules.

The copy's modules are placed in a package with a unique name, and get their own `__import__`, which imports
from that package. So an import inside a function finds the right version too, however late it runs.
"""

import builtins
import hashlib
import importlib
import linecache
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from concern.code_origin import is_user_file
from concern.config.modules import ALIAS_PREFIX, DB_PROCESSES, find_module, location_of, stand_ins

log = logging.getLogger("labrig")

SAVED_PREFIX = f"{ALIAS_PREFIX}saved_"

installed_copies: dict[str, "SavedCode"] = {}  # The keys are the names of their packages.


def is_saved_module(name: str) -> bool:
    """Return whether the module with this `__name__` was imported from a run's copy of the code."""
    return SAVED_PREFIX in name


@dataclass(frozen=True)
class SavedCode:
    """A run's copy of the user's code. The object is also the finder and the loader of its modules.

    Args:
        folder: Where the copy lies, for tracebacks.
        contents: The content of each file, by a name such as `nets/resnet.py`.
        paths: The present path of each file in the user's project. That becomes its module's `__file__`, so
            that the code finds the files next to it.
        old_paths: Where each file was when the run was trained.
    """

    folder: Path
    contents: dict[str, bytes]
    paths: dict[str, Path]
    old_paths: dict[str, Path]

    @cached_property
    def package(self) -> str:
        """The unique name of the package under which a run's saved modules are imported."""
        identity = repr((self.contents, self.paths)).encode()
        return SAVED_PREFIX + hashlib.blake2b(identity, digest_size=6).hexdigest()

    @cached_property
    def files_by_module(self) -> dict[str, str]:
        """The name of each saved file, such as `nets/resnet.py`, by the full name of its module."""
        return {self.module_name(name): name for name in self.paths}

    @cached_property
    def project_folders(self) -> dict[str, list[str]]:
        """For each saved package, the project's folders to search for modules that the run did not save."""
        folders: dict[str, list[str]] = {}
        for name, path in self.paths.items():
            packages = [self.package, *name.split("/")[:-1]]
            for depth, folder in zip(range(len(packages), 0, -1), path.parents, strict=False):
                folders.setdefault(".".join(packages[:depth]), []).append(str(folder))
        return {package: list(dict.fromkeys(paths)) for package, paths in folders.items()}

    def module_name(self, name: str) -> str:
        """Return the full module name under which a saved file, such as `nets/resnet.py`, is imported."""
        parts = name.removesuffix(".py").removesuffix("/__init__").replace(".", "_").split("/")
        # A file from data/processes/ of DB (the DBNet authors' project) is placed in labrig's package of that
        # name, so that its relative imports work.
        if parts[:-1] == DB_PROCESSES:
            return ".".join([*DB_PROCESSES, f"{self.package}_{parts[-1]}"])
        return ".".join([self.package, *parts])

    def name_of(self, file: Path) -> str | None:
        """Return the name under which the run saved a file of the user's project, or None if it did not."""
        spellings = (file, file.resolve())
        for paths in (self.paths, self.old_paths):
            for name, path in paths.items():
                if path in spellings or path.resolve() in spellings:
                    return name
        return None

    def has(self, module: str) -> bool:
        """Return whether a dotted module name belongs to the user's project, whose code the run saved.

        Project modules that were not saved count too. The answer is False if an installed package has the
        same top-level name.
        """
        top_name = module.partition(".")[0]
        if top_name not in self.is_local:
            full_name = f"{self.package}.{top_name}"
            spec = find_module(top_name)
            location = location_of(spec)
            is_installed = spec is not None and not (location and is_user_file(str(location)))
            is_saved = full_name in self.files_by_module or full_name in self.project_folders
            unsaved = PathFinder.find_spec(top_name, self.project_folders.get(self.package, []))
            # A mere folder, which has no loader, must not hide a package that is installed from a checkout.
            is_unsaved = unsaved is not None and (unsaved.loader is not None or spec is None)
            self.is_local[top_name] = not is_installed and (is_saved or is_unsaved)
        return self.is_local[top_name]

    @cached_property
    def is_local(self) -> dict[str, bool]:
        """The cached results of `has` by top-level name, since an import in `forward` runs at every step."""
        return {}

    def install(self) -> None:
        """Register the import hooks for a run's saved modules, and mark this copy as the one used last.

        A spawned process must call this before it unpickles objects from those modules.
        """
        if self.package not in installed_copies:
            sys.meta_path.insert(0, self)
        installed_copies[self.package] = installed_copies.pop(self.package, self)
        if PlainNames not in sys.meta_path:
            sys.meta_path.append(PlainNames)

    def import_file(self, name: str) -> ModuleType:
        """Import the run's saved version of a file such as `nets/resnet.py`."""
        self.install()
        return importlib.import_module(self.module_name(name))

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Act as `importlib.import_module`, but import the project's modules from the run's saved code."""
        if package and not is_saved_module(package) and self.has(package):
            package = f"{self.package}.{package}"
        if name.startswith(".") or not self.has(name):
            return importlib.import_module(name, package)
        self.install()
        try:
            return importlib.import_module(f"{self.package}.{name}")
        except ModuleNotFoundError as error:
            error.name = (error.name or "").removeprefix(f"{self.package}.")
            raise

    def run_import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        """Act as `__import__` in a run's saved modules, so that they import each other's saved version."""
        top_name = name.partition(".")[0]
        # Python's C code, such as pickle's, passes an empty list, and then expects the name in `sys.modules`.
        if level or fromlist == [] or not self.has(name):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return RedirectedImportlib(self) if module is importlib else module
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top_name}"]

    def find_spec(self, module: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the import spec of a module in the saved code's package, or None for any other module.

        Python's import system calls this. If the run did not save the module, the project's present file is
        used, with a warning.
        """
        if module in self.files_by_module or module in self.project_folders:
            spec = ModuleSpec(module, self)  # type: ignore[arg-type]
            spec.submodule_search_locations = self.project_folders.get(module)
            return spec
        if not module.startswith(f"{self.package}."):
            return None
        unsaved = PathFinder.find_spec(module, path)
        if unsaved and unsaved.origin and unsaved.origin.endswith(".py"):
            log.warning(f"the run did not save {unsaved.origin}, so today's file is used")
            unsaved.loader = self  # type: ignore[assignment]
        return unsaved

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to create the empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Execute a saved module's source, with an `__import__` that prefers the run's saved modules."""
        if name := self.files_by_module.get(module.__name__):
            source, source_file = self.contents[name], str(self.folder / name)
            module.__file__ = str(self.paths[name]) if self.paths[name].parent.is_dir() else source_file
            # TorchScript and tracebacks need the source, even on a machine that cannot read the run folder.
            linecache.cache[source_file] = (0, None, decode_source(source).splitlines(True), source_file)
        elif source_file := getattr(module, "__file__", None) or "":
            source = Path(source_file).read_bytes()
        else:
            return  # The module is a package with no `__init__.py`.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.run_import}
        exec(compile(source, source_file, "exec", dont_inherit=True), vars(module))


class RedirectedImportlib(ModuleType):
    """The `importlib` that a run's saved code gets, whose `import_module` prefers the saved modules."""

    def __init__(self, code: SavedCode) -> None:
        """Imitate `importlib`, with an `import_module` that imports from the run's saved `code`."""
        super().__init__(importlib.__name__)
        self.import_module = code.import_module

    def __getattr__(self, name: str) -> Any:
        """Forward every other attribute to the real `importlib`."""
        return getattr(importlib, name)


class PlainNames:
    """An import finder of last resort, which offers a run's saved modules under their ordinary names.

    Unpickling a dataset, or torch.compile, may import such a name from outside the saved code.
    """

    @classmethod
    def find_spec(cls, module: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return an import spec for `module` if the saved code that was used last has it, or else None."""
        for code in list(installed_copies.values())[-1:]:
            full_name = f"{code.package}.{module}"
            if full_name in code.files_by_module or full_name in code.project_folders:
                return ModuleSpec(module, cls, loader_state=full_name)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Leave it to Python to create the empty module."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        """Make an empty module forward its attributes to the run's saved module of the same name.

        Its `__path__` is empty, so that no submodule is imported from the project's present files.
        """
        assert module.__spec__
        saved_module = importlib.import_module(module.__spec__.loader_state)
        vars(module).update(__path__=[], __getattr__=lambda name: getattr(saved_module, name))
        stand_ins.add(module.__name__)
