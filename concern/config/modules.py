"""Importing the user's own Python files, whatever they are called and wherever labrig runs."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from concern.config.compose import is_file

ALIAS_PREFIX = "_labrig_"

loaded_files: dict[Path, ModuleType] = {}


def module_file(name: str, folders: Iterable[Path]) -> Path | None:
    """The file of the dotted module `name` in the first of `folders` that has it."""
    for folder in folders:
        place = folder.joinpath(*name.split("."))
        for file in (place / "__init__.py", place.parent / f"{place.name}.py"):
            if is_file(file):
                return file
    return None


def import_root(file: Path) -> tuple[Path, list[str]]:
    """The folder above the outermost package that holds `file`, and the module's dotted name from there."""
    root = file.parent
    parts = [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def import_file(file: Path) -> ModuleType:
    """Import a file under its natural name, or under an alias if that name is taken, as `data` is."""
    file = file.resolve()
    if file not in loaded_files:
        root, parts = import_root(file)
        # Appended, so that the files next to it can be imported but cannot shadow an installed package.
        for folder in (str(root), str(file.parent)):
            if folder not in sys.path:
                sys.path.append(folder)
        importlib.invalidate_caches()
        if all(map(str.isidentifier, parts)) and is_found_in(parts[0], root):
            loaded_files[file] = importlib.import_module(".".join(parts))
        else:
            loaded_files[file] = import_as_alias(file, parts)
    return loaded_files[file]


def is_found_in(name: str, root: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # already imported, and not from a file
        return False
    places = (root / f"{name}.py", root / name / "__init__.py")
    return bool(spec and spec.origin and Path(spec.origin).resolve() in places)


def import_as_alias(file: Path, parts: list[str]) -> ModuleType:
    name = ALIAS_PREFIX + hashlib.blake2b(bytes(file), digest_size=6).hexdigest()
    # A file in a DB checkout's data/processes/ joins our package of that name, so its relative imports work.
    if parts[:-1] == ["data", "processes"]:
        name = f"data.processes.{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
