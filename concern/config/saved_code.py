"""Importing the copy of the user's code that a run saved, beside any other version of the same modules.

The copy's modules are placed in a package with a unique name, and get an `__import__` of their own that leads
there. So an import inside a function finds the right version too, however late it runs.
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
        paths: Where each file's place in the project is today. That becomes its module's `__file__`, so that
            the code finds the files beside it.
        old_paths: Where each file was when the run was trained.
    """

    folder: Path
    contents: dict[str, bytes]
    paths: dict[str, Path]
    old_paths: dict[str, Path]

    @cached_property
    def package(self) -> str:
        """The name of the package that holds the copy's modules."""
        identity = repr((self.contents, self.paths)).encode()
        return SAVED_PREFIX + hashlib.blake2b(identity, digest_size=6).hexdigest()

    @cached_property
    def files_by_module(self) -> dict[str, str]:
        """The name of each file, by the full name of its module."""
        return {self.module_name(name): name for name in self.paths}

    @cached_property
    def project_folders(self) -> dict[str, list[str]]:
        """The project's folders for each of the copy's packages, where modules that it lacks are sought."""
        folders: dict[str, list[str]] = {}
        for name, path in self.paths.items():
            packages = [self.package, *name.split("/")[:-1]]
            for depth, folder in zip(range(len(packages), 0, -1), path.parents, strict=False):
                folders.setdefault(".".join(packages[:depth]), []).append(str(folder))
        return {package: list(dict.fromkeys(paths)) for package, paths in folders.items()}

    def module_name(self, name: str) -> str:
        """Return the full name of the module for a file such as `nets/resnet.py`."""
        parts = name.removesuffix(".py").removesuffix("/__init__").replace(".", "_").split("/")
        if parts[:-1] == DB_PROCESSES:  # Its relative imports must lead into labrig's package of that name.
            return ".".join([*DB_PROCESSES, f"{self.package}_{parts[-1]}"])
        return ".".join([self.package, *parts])

    def name_of(self, file: Path) -> str | None:
        """Return the name under which the copy has a file of the project, or None if it lacks the file."""
        spellings = (file, file.resolve())
        for paths in (self.paths, self.old_paths):
            for name, path in paths.items():
                if path in spellings or path.resolve() in spellings:
                    return name
        return None

    def has(self, module: str) -> bool:
        """Return whether the dotted name belongs to the project. An installed package of that name wins."""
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
        """The answers of `has` so far, since an import inside `forward` asks at every step."""
        return {}

    def install(self) -> None:
        """Let Python find the copy's modules. A spawned process must call this before it unpickles them."""
        if self.package not in installed_copies:
            sys.meta_path.insert(0, self)
        installed_copies[self.package] = installed_copies.pop(self.package, self)
        if PlainNames not in sys.meta_path:
            sys.meta_path.append(PlainNames)

    def import_file(self, name: str) -> ModuleType:
        """Import the copy of a file such as `nets/resnet.py`."""
        self.install()
        return importlib.import_module(self.module_name(name))

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Act as `importlib.import_module`, but take the project's modules from the copy."""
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
        """Act as `__import__` for the copy's modules."""
        top_name = name.partition(".")[0]
        # Python's C code, such as pickle's, passes an empty list, and then expects the name in `sys.modules`.
        if level or fromlist == [] or not self.has(name):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return RedirectedImportlib(self) if module is importlib else module
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top_name}"]

    def find_spec(self, module: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of one of the copy's modules, or None for any other. Python's import calls this."""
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
        """Run a module's source, with imports that lead into the copy."""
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
    """What `import importlib` gives to saved code: the same, but `import_module` leads into the copy."""

    def __init__(self, code: SavedCode) -> None:
        super().__init__(importlib.__name__)
        self.import_module = code.import_module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib, name)


class PlainNames:
    """The last finder that Python asks. It offers the saved modules under their ordinary names.

    A pickled dataset or torch.compile asks for such a name from outside the saved code.
    """

    @classmethod
    def find_spec(cls, module: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return a spec for the module of this name in the copy that was used last, or None."""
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
        """Give the empty module the saved module's members, and no folder that today's files could be in."""
        assert module.__spec__
        saved_module = importlib.import_module(module.__spec__.loader_state)
        vars(module).update(__path__=[], __getattr__=lambda name: getattr(saved_module, name))
        stand_ins.add(module.__name__)
