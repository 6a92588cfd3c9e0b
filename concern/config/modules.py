"""Importing the user's own Python files, whatever they are called and wherever labrig runs."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from concern.code_origin import is_user_file
from concern.config.compose import is_file

ALIAS_PREFIX = "_labrig_"
DB_PROCESSES = ["data", "processes"]

loaded_files: dict[Path, ModuleType] = {}
# This holds each file's content when its module was first seen, with that module's spec if it was imported.
seen_sources: dict[Path, tuple[ModuleSpec | None, bytes]] = {}
# These are the modules that the user's program had imported from a folder before labrig imported any.
users_imports: dict[Path, set[str]] = {}
stand_ins: set[str] = set()  # These entries of `sys.modules` only stand for a module that a run saved.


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
        while stand_ins:
            sys.modules.pop(stand_ins.pop(), None)
        if root not in users_imports:
            users_imports[root] = set(modules_under(root))
        # The folders go last, so that the file's neighbours can be imported but shadow no installed package.
        for folder in (str(root), str(file.parent)):
            if folder not in sys.path:
                sys.path.append(folder)
        importlib.invalidate_caches()
        if all(map(str.isidentifier, parts)) and is_found_in(parts[0], root):
            loaded_files[file] = importlib.import_module(".".join(parts))
        else:
            loaded_files[file] = import_as_alias(file, parts)
        for path in (file, *modules_under(root).values()):
            with suppress(OSError):
                source_in_use(path, path.relative_to(root).as_posix())
    return loaded_files[file]


def modules_under(root: Path) -> dict[str, Path]:
    """Return the file of each of the user's modules that was imported from the folder `root`, by name."""
    files, prefix = {}, str(root)
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        # Comparing strings avoids making paths for thousands of modules.
        if isinstance(origin, str) and origin.startswith(prefix):
            stem = os.sep.join([prefix, *name.split(".")])  # noqa: PTH118
            if origin in (f"{stem}.py", f"{stem}{os.sep}__init__.py"):
                files[name] = Path(origin)
    return {name: file for name, file in files.items() if is_user_file(str(file))}


def source_in_use(file: Path, name: str) -> bytes:
    """Return the source that this process runs for a file, which may have been edited since its import.

    `name` is the file's path from the folder that it is imported from, such as `nets/resnet.py`.
    """
    module_name = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    module = loaded_files.get(file)
    namesake = sys.modules.get(module_name)
    if not module and Path(getattr(namesake, "__file__", None) or "").resolve() == file:
        module = namesake
    spec = module.__spec__ if module else None
    seen_spec, source = seen_sources.get(file, (None, None))
    is_reloaded = seen_spec is not None and seen_spec is not spec
    if module is None or source is None or is_reloaded:
        source = file.read_bytes()
    seen_sources[file] = spec, source
    return source


def forget_if_edited(root: Path) -> None:
    """Have the modules from the folder `root` imported anew, if any was edited since labrig imported it.

    Those that the user's program imported by itself stay, since the program holds their classes.
    """
    if root not in users_imports:
        return
    modules = modules_under(root)
    users_files = {modules.pop(name) for name in users_imports[root] if name in modules}
    files = {*modules.values(), *(file for file in loaded_files if file.is_relative_to(root))} - users_files
    if not any(map(is_edited, files)):
        return
    for name in modules:
        del sys.modules[name]
    for file in files:
        loaded_files.pop(file, None)
        seen_sources.pop(file, None)
        with suppress(
            OSError
        ):  # Python trusts its bytecode after an edit of the same size in the same second.
            Path(importlib.util.cache_from_source(str(file))).unlink()


def is_edited(file: Path) -> bool:
    """Return whether a file's content differs from the one that this process first saw."""
    return file in seen_sources and is_file(file) and file.read_bytes() != seen_sources[file][1]


def would_import_other_code(paths: Mapping[str, Path], contents: Mapping[str, bytes]) -> bool:
    """Return whether importing these files would give code other than `contents`. The keys are their names.

    That is so if this process has imported an earlier version of a file, or another project's module of the
    same name.
    """
    for name, path in paths.items():
        if path in seen_sources and seen_sources[path][1] != contents[name]:
            return True
        # A lone file imports no other by name, and is itself imported by its path.
        location = location_of(find_module(name.partition("/")[0].removesuffix(".py")))
        if len(paths) > 1 and location and is_user_file(str(location)) and not path.is_relative_to(location):
            return True
    return False


def find_module(name: str) -> ModuleSpec | None:
    """Return the spec of a top-level module without importing it, or None if only a run has the module."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # A module that is imported already may have no spec.
        return None
    return None if spec and str(spec.loader_state).startswith(ALIAS_PREFIX) else spec


def location_of(spec: ModuleSpec | None) -> Path | None:
    """Return a package's folder or a module's file, or None if there is no module or it is built in."""
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).resolve()
    return Path(spec.origin).resolve() if spec and spec.origin and spec.has_location else None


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
    if parts[:-1] == DB_PROCESSES:
        name = f"data.processes.{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
