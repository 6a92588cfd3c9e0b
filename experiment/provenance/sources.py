"""Collecting the user's code: the files that an experiment names, and the local modules that those import."""

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from itertools import count
from pathlib import Path
from typing import Any

from concern.code_origin import is_user_file
from concern.config.modules import (
    find_module,
    import_root,
    location_of,
    module_file,
    modules_under,
    source_in_use,
)
from concern.config.plan import Call, calls_in
from concern.config.python_reader import is_class_or_function
from concern.config.saved_code import SavedCode, is_saved_module
from concern.file_names import safe_name
from concern.nested import leaves
from experiment.provenance.code_secrets import code_digest
from experiment.provenance.libraries import distribution_of
from experiment.provenance.record import Code, combine_digests


class Sources:
    """The source code of an experiment, as this process runs it.

    Imports are read from the source, so that one inside a function counts before it has run. Modules that are
    already imported from the folders of `files` count too, since their names may have been computed.

    Args:
        files: The Python files that the experiment names, and the script that holds it.
        plan: The experiment's calls, whose classes may come from further modules.
        project: The project's folder. A package inside it is the user's code even if it is installed.
        saved: The code of an earlier run, if the experiment runs that in place of today's files.

    Attributes:
        contents: The content of each file, by a name such as `nets/resnet.py`.
        paths: Where each file lies in the project, by the same name.
        libraries: The top-level names of the other modules that the code imports or the classes come from.
    """

    def __init__(self, files: list[Path], plan: Call, project: Path, saved: SavedCode | None) -> None:
        self.contents: dict[str, bytes] = {}
        self.paths: dict[str, Path] = {}
        self.libraries: set[str] = set()
        self.saved = saved
        if saved:
            self.contents |= saved.contents
            self.paths |= saved.paths
            for name, content in saved.contents.items():
                imports = imported_names(content, package_of(name))
                self.libraries |= {module.partition(".")[0] for module in imports if not saved.has(module)}
            files = [file for file in files if not saved.name_of(file)]
        roots = dict.fromkeys(import_root(file)[0] for file in files)
        self.folders = [project, *roots]
        for file in files:
            self.add_named_file(file)
        for root in roots:
            for module in modules_under(root):
                self.add_module(module)
        for definition in definitions_in(plan):
            self.add_definition(definition)

    def record(self) -> Code:
        """Return the digests and the paths of the files."""
        files = {name: code_digest(content) for name, content in sorted(self.contents.items())}
        paths = {name: str(path) for name, path in sorted(self.paths.items())}
        return Code(combine_digests(files), files, paths)

    def add_named_file(self, file: Path) -> None:
        """Add a file that is known by its path, with the packages that it lies in."""
        root, parts = import_root(file)
        self.add_file(file.relative_to(root).as_posix(), file)
        if len(parts) > 1 and location_of(find_module(parts[0])) == root / parts[0]:
            self.add_module(".".join(parts))

    def add_module(self, module: str) -> None:
        """Add the files of a dotted module and its packages if they are local, or else note its library."""
        parts = module.split(".")
        location = location_of(find_module(parts[0]))
        if location is None or parts[0] == "__main__":
            return
        is_in_project = any(map(location.is_relative_to, self.folders))
        if not is_user_file(str(location)) or (not is_in_project and distribution_of(parts[0])):
            self.libraries.add(parts[0])
            return
        for length in range(1, len(parts) + 1):
            if file := module_file(".".join(parts[:length]), [location.parent]):
                self.add_file(file.relative_to(location.parent).as_posix(), file)

    def add_file(self, name: str, file: Path) -> None:
        """Add a file and all that it imports. If another file has its name, it goes into a folder `~2`."""
        file = file.resolve()
        names = (f"~{number}/{name}" if number > 1 else name for number in count(1))
        free_name = next(candidate for candidate in names if self.paths.get(candidate, file) == file)
        if free_name in self.contents:
            return
        with suppress(OSError):  # A file may have been deleted since it was imported.
            self.contents[free_name] = source_in_use(file, name)
            self.paths[free_name] = file
            for module in imported_names(self.contents[free_name], package_of(name)):
                self.add_module(module)

    def add_definition(self, definition: Any) -> None:
        """Add the module that defines a class or a function. For a notebook, add the definition alone."""
        module = str(definition.__module__)
        if is_saved_module(module):
            return
        file = getattr(sys.modules.get(module), "__file__", None)
        if module != "__main__":
            self.add_module(module)
        elif file and Path(file).is_file():
            self.add_file(Path(file).name, Path(file))
        elif source := notebook_source(definition):
            self.contents[f"__main__/{safe_name(definition.__qualname__)}.py"] = source.encode()


def package_of(name: str) -> str:
    """Return the package of a file, which is `nets` for `nets/resnet.py` and for `nets/__init__.py`."""
    return ".".join(name.split("/")[:-1])


@lru_cache(1024)
def imported_names(source: bytes, package: str) -> list[str]:
    """Return the dotted names that a file in `package` imports anywhere. Some may be no modules."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function = getattr(node.func, "attr", getattr(node.func, "id", None))
            if function in ("import_module", "__import__"):
                names.append(str(node.args[0].value))
    absolute_names = []
    for name in names:
        with suppress(ImportError):  # A relative import may reach above the package.
            absolute_names.append(resolve_name(name, package))
    return absolute_names


def definitions_in(plan: Call) -> list[Any]:
    """Return the classes and functions that a plan uses, with their base classes.

    The layers of a model that was given ready-made count too.
    """
    values: list[Any] = []
    for call in calls_in(plan):
        values += [call.component, getattr(call.component, "__self__", None)]
        values += [value for _, value in leaves(call.arguments) if is_class_or_function(value)]
        values += map(type, layers_of(call.ready_made))
    definitions = filter(is_class_or_function, values)
    return list(dict.fromkeys(base for value in definitions for base in getattr(value, "__mro__", [value])))


def layers_of(value: Any) -> Iterable[Any]:
    """Return all the modules of a torch module, and nothing for any other value."""
    from torch import nn  # Reading a run's record must not need torch.

    return value.modules() if isinstance(value, nn.Module) else ()


def notebook_source(definition: Any) -> str:
    """Return the source of a notebook's function, or of a class's methods, as far as Python has kept it.

    Python finds a function's source through its cell, but the source of a whole class only in a file.
    """

    def sources() -> Iterator[str]:
        for member in vars(definition).values() if inspect.isclass(definition) else [definition]:
            with suppress(OSError, TypeError):
                yield inspect.getsource(getattr(member, "fget", member))

    return "\n".join(sources())
