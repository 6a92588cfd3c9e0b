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
    """Return the file of the dotted module `name` in the first of `folders` that has it, or else None."""
    for folder in folders:
        path = folder.joinpath(*name.split("."))
        for file in (path / "__init__.py", path.parent / f"{path.name}.py"):
            if is_file(file):
                return file
    return None


def import_root(file: Path) -> tuple[Path, list[str]]:
    """Return the folder that must be on `sys.path` to import `file`, and the parts of its module name.

    For `project/nets/resnet.py`, where `nets` is a package, they are `project` and `["nets", "resnet"]`.
    """
    root = file.parent
    parts = [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        parts.insert(0, root.name)
        root = root.parent
    return root, parts


def import_file(file: Path) -> ModuleType:
    """Import a user's Python file once, and return its module.

    The module gets its normal name if possible. If another module has that name, as labrig's `data` package
    does for a user's `data.py`, it gets a unique alias.
    """
    file = file.resolve()
    if file not in loaded_files:
        root, parts = import_root(file)
        # The folders go last, so that the file's neighbours can be imported but shadow no installed package.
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
    """Return whether `import name` would load the module or package that lies in the folder `root`."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # The module is imported already, and not from a file.
        return False
    files = (root / f"{name}.py", root / name / "__init__.py")
    return bool(spec and spec.origin and Path(spec.origin).resolve() in files)


def import_as_alias(file: Path, parts: list[str]) -> ModuleType:
    """Import `file` under a module name made from a hash of its path.

    Args:
        parts: The parts of the module name that the file would normally have.
    """
    name = ALIAS_PREFIX + hashlib.blake2b(bytes(file), digest_size=6).hexdigest()
    # A file from data/processes/ in a checkout of DB (the DBNet authors' project) is placed in labrig's
    # package of that name, so that its relative imports work.
    if parts[:-1] == ["data", "processes"]:
        name = f"data.processes.{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
