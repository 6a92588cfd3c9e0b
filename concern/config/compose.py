"""From files and those they import to one set of definitions."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from concern.config import limits
from concern.config.mistakes import Budget, Report
from concern.config.nodes import Broken, Items, Layers, Node, Origin, Scalar, Source, Table, describe
from concern.config.python_reader import PythonReader, dict_source
from concern.config.reading import open_source, read
from concern.errors import suggest

ROOT = "Experiment"
SECTIONS = ("import", "package", "define")
NAME = re.compile(r"\w[\w-]*")

FileOrDict = Path | Mapping[str, Any]


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name too long for the system, or a folder that may not be entered
        return False


class Composition:
    """Reads files and their imports into definitions, each a stack of mappings still to be merged.

    Each file is laid over those before it. Their top-level keys make up one more definition, `Experiment`.
    """

    def __init__(
        self,
        files: Sequence[FileOrDict],
        report: Report,
        recipes: Mapping[str, Path],
        is_settings: Callable[[type], bool],
    ) -> None:
        self.recipes = recipes
        self.report = report
        self.budget = Budget(report)
        self.python_reader = PythonReader(self.budget, is_settings)
        documents = [self.read_given(file) for file in files]
        self.given = [source for source, _ in documents]  # as opposed to imported
        start = Origin(self.given[0])
        self.definitions = {ROOT: Layers(start, [Table(start)])}
        self.packages: list[Scalar] = []
        self.finished: set[Path | None] = set()
        self.ranks = 0
        for source, document in documents:
            self.include(source, document, [])

    def read_given(self, file: FileOrDict) -> tuple[Source, Node]:
        if isinstance(file, Mapping):
            source = dict_source("the dict")
            return source, self.python_reader.read(file, Origin(source))
        source = open_source(file)
        return source, read(source, self.budget)

    def rank(self, source: Source) -> None:
        self.ranks += 1
        source.rank = self.ranks

    def include(self, source: Source, document: Node, importers: list[Source]) -> None:
        if isinstance(document, Table):
            for name in self.names(document, "import"):
                self.follow(name, [*importers, source])
            self.packages += self.names(document, "package")
            self.define_all(listed(document.get("define")))
            self.definitions[ROOT].layers.append(document.without(*SECTIONS))
        else:
            self.refuse(document, (), "a mapping of settings", "start with a key such as `structure:`")
        self.rank(source)
        self.finished.add(source.path)

    def follow(self, name: Scalar, importers: list[Source]) -> None:
        relative, folder = Path(name.text.replace("\\", "/")), name.origin.source.folder
        places = list(dict.fromkeys(base / relative for base in (folder, Path.cwd(), *folder.parents)))
        found = next(filter(is_file, places), self.recipes.get(name.text))
        if found is None:
            self.report.incomplete = True
            tried = ", ".join(map(str, places))
            siblings = [str(relative.with_name(file.name)) for file in files_beside(places[0])]
            fix = suggest(str(relative), [*siblings, *self.recipes], "give its path from this file's folder")
            self.report.add(name.origin, ("import",), f"cannot find {describe(name)}; tried {tried}", fix)
            return
        source, chain = open_source(found), [importer.path for importer in importers]
        if source.path in chain:
            cycle = " → ".join(one.name for one in [*importers[chain.index(source.path) :], source])
            self.report.add(name.origin, ("import",), f"the imports form a cycle: {cycle}", "remove one")
        elif len(importers) > limits.IMPORT_DEPTH:
            problem = f"imports nest more than {limits.IMPORT_DEPTH} deep"
            raise self.report.past_limit(name.origin, ("import",), problem, "import the files side by side")
        elif source.path not in self.finished:  # importing it again would undo later files' changes to it
            self.include(source, read(source, self.budget), importers)

    def names(self, document: Table, section: str) -> list[Scalar]:
        names = []
        for node in listed(document.get(section)):
            if isinstance(node, Scalar) and node.text and not node.null:
                names.append(node)
            else:
                self.refuse(node, (section,), "a name", f"write `{section}: [first, second]`")
        return names

    def define_all(self, nodes: list[Node]) -> None:
        for index, node in enumerate(nodes):
            path = ("define", str(index))
            name = node.get("name") if isinstance(node, Table) else None
            if not isinstance(node, Table):
                self.refuse(node, path, "a mapping with a `name`", "write `- {name: …, class: …}`")
            elif name is None:
                self.report.incomplete = True
                self.report.add(node.origin, path, "this definition has no `name`", "add `name: …`")
            elif isinstance(name, Scalar) and NAME.fullmatch(name.text):
                self.define(name, node.without("name"))
            else:
                self.refuse(name, (*path, "name"), "a name", "use letters, digits, `_` and `-`")

    def define(self, name: Scalar, body: Table) -> None:
        base = body.get("base")
        extends = isinstance(base, Scalar) and base.text.removeprefix("^") == name.text
        if extends and name.text in self.definitions:
            self.definitions[name.text].layers.append(body.without("base"))
        elif name.text == ROOT and "class" not in body.entries:
            self.definitions[ROOT].layers.append(body)
        else:
            self.definitions[name.text] = Layers(name.origin, [body])

    def refuse(self, node: Node, path: tuple[str, ...], expected: str, fix: str) -> None:
        self.report.incomplete = True
        if not isinstance(node, Broken):
            self.report.add(node.origin, path, f"expected {expected}, found {describe(node)}", fix)


def listed(node: Node | None) -> list[Node]:
    """A list's items. One value stands for a list of one, and null for none."""
    if node is None or (isinstance(node, Scalar) and node.null):
        return []
    return node.items if isinstance(node, Items) else [node]


def files_beside(path: Path) -> list[Path]:
    try:
        return list(path.parent.iterdir()) if path.name else []
    except (OSError, ValueError):
        return []
