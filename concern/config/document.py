"""The stages of the language, in order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from concern.config.advice import hydra_override_hint
from concern.config.check import Checker
from concern.config.compose import ROOT, Composition, FileOrDict, files_beside, is_file
from concern.config.mistakes import ConfigError, Mistake, Report
from concern.config.nodes import Items, KeyPath, Layers, Node, Origin, Reference, Scalar, Source, Table
from concern.config.overrides import Override, apply_overrides, parse_override, python_override
from concern.config.plan import Call
from concern.config.registry import Registry
from concern.config.resolve import Resolver
from concern.config.signature import signature_of, takes_flags
from concern.errors import InputError, nearest
from concern.files import shown

Peek = Callable[[KeyPath], Node | None]
Overrides = Sequence[str] | Mapping[str, Any]


@dataclass
class Document:
    """An experiment that has passed the check."""

    plan: Call
    definitions: dict[str, Node]  # resolved, and only those in use
    packages: list[str]
    code: list[Path]  # the user's Python files
    warnings: list[Mistake]
    takes_flags: bool  # some component is DB-style
    overridden: dict[str, list[Node]]  # the layers that overrides and flags added to each definition

    def tree(self) -> Table:
        """The experiment complete in itself: no imports, `base` or `${}`, and absolute paths."""
        origin = Origin(Source("resolved", ""))
        tree = Table(origin)
        if self.packages:
            tree.put("package", Items(origin, [Scalar(origin, name, quoted=True) for name in self.packages]))
        tables = {name: node for name, node in self.definitions.items() if isinstance(node, Table)}
        named = [Table(origin).put("name", Scalar(tables[name].origin, name, quoted=True)) for name in tables]
        for heading, table in zip(named, tables.values(), strict=True):
            heading.entries |= table.entries
        if others := [one for one, name in zip(named, tables, strict=True) if name != ROOT]:
            tree.put("define", Items(origin, [*others]))
        tree.entries |= tables[ROOT].entries
        return tree

    def remember(self, *keys: str, text: str) -> None:
        """Add a value to the tree, and not to the plan."""
        node = self.definitions[ROOT]
        for key in keys[:-1]:
            assert isinstance(node, Table)
            if not isinstance(node.get(key), Table | Reference):
                node.put(key, Table(node.origin))
            inner = node.entries[key].node
            node = self.definitions[inner.name] if isinstance(inner, Reference) else inner
        assert isinstance(node, Table)
        node.put(keys[-1], Scalar(node.origin, text, quoted=True))

    def forget(self, *keys: str) -> None:
        """Leave a value out of the tree, with any mapping that held nothing else. The plan keeps it."""
        self.remove(self.definitions[ROOT], keys)

    def remove(self, node: Node | None, keys: KeyPath) -> bool:
        table = self.definitions[node.name] if isinstance(node, Reference) else node
        if not isinstance(table, Table) or keys[0] not in table.entries:
            return False
        if len(keys) == 1 or self.remove(table.get(keys[0]), keys[1:]):
            del table.entries[keys[0]]
        return not table.entries and table is node


def load_document(
    files: Sequence[FileOrDict],
    root: type,
    registry: Registry,
    overrides: Overrides = (),
    shorthands: Callable[[Peek], Iterable[Override]] | None = None,
    later_overrides: Sequence[Overrides] = (),
    relocations: Mapping[Path, Callable[[str], str]] | None = None,
) -> Document:
    """Read and check files or dicts, each over those before, or raise a ConfigError with all its mistakes.

    `shorthands` gives the overrides that flags stand for, which may depend on what the experiment holds.
    `later_overrides` are applied after those, one set at a time.
    `relocations` give today's place for a path, for each file that was saved elsewhere.
    """
    for file in files:
        if isinstance(file, Path):
            require_file(file)
    report = Report()
    fields = signature_of(root).parameters
    composition = Composition(files, report, registry.recipes, registry.is_settings)
    for file, relocate in (relocations or {}).items():
        relocate_paths(composition, file.resolve(), relocate)
    apply_overrides(composition, read_overrides(overrides, composition), fields)
    if shorthands:
        with report.trial():
            flags = list(shorthands(Resolver(composition, fields).peek))
        apply_overrides(composition, flags, fields)
    for later in later_overrides:
        apply_overrides(composition, read_overrides(later, composition), fields)
    overridden = {
        name: [layer for layer in definition.layers if layer.origin.source.is_override]
        for name, definition in composition.definitions.items()
    }
    resolver = Resolver(composition, fields)
    definitions = resolver.resolve()
    for package in composition.packages:
        registry.add_package(package, report)

    checker = Checker(definitions, registry, report)
    plan = checker.check(root)
    used, calls = set(checker.used), list(checker.shared.values())
    checker.check_unused()
    if report.mistakes:
        folders = [Path.cwd(), *(file.parent for file in files if isinstance(file, Path))]
        raise ConfigError([with_hydra_hint(mistake, folders) for mistake in report.mistakes.values()])
    warn_of_unused(composition, resolver, checker.used)
    in_use = {name: node for name, node in definitions.items() if name in used}
    flagged = any(takes_flags(call.component) for call in calls)
    warnings = list(report.warnings.values())
    packages = list(reversed(registry.packages))
    return Document(plan, in_use, packages, registry.files, warnings, flagged, overridden)


def with_hydra_hint(mistake: Mistake, folders: list[Path]) -> Mistake:
    """`model=big` fails in several ways, by whether `model` is unknown, a section or a definition."""
    source = mistake.origin.source
    hint = hydra_override_hint(source.text, folders) if source.is_override else None
    return replace(mistake, fix=hint or mistake.fix)


def relocate_paths(composition: Composition, file: Path, relocate: Callable[[str], str]) -> None:
    moved: list[Scalar] = []
    waiting: list[Node] = [*composition.packages, *composition.definitions.values()]
    seen: set[Node] = set()  # aliases share their nodes
    for node in waiting:
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, Layers):
            waiting += node.layers
        elif isinstance(node, Items):
            waiting += node.items
        elif isinstance(node, Table):
            waiting += [entry.node for entry in node.entries.values()]
        elif (
            isinstance(node, Scalar)
            and node.origin.source.path == file
            and (text := relocate(node.text)) != node.text
        ):
            node.text = text
            moved.append(node)
    if moved:
        places = ", ".join(dict.fromkeys(node.text for node in moved))
        problem = f"the project was moved or copied, so these are used: {places}"
        composition.report.warn(moved[0].origin, (), problem, "none, if those are the same files")


def read_overrides(overrides: Overrides, composition: Composition) -> list[Override]:
    if isinstance(overrides, Mapping):
        return [python_override(key, value, composition.python_reader) for key, value in overrides.items()]
    return [override for text in overrides if (override := parse_override(text, composition.budget))]


def require_file(path: Path) -> None:
    if runs := sorted(one.name for one in files_beside(path / "runs") if one.name.startswith("version_")):
        raise InputError(f"{shown(path)} holds several runs; name one, such as {shown(path / runs[-1])}")
    if not is_file(path):
        match = nearest(path.name, [file.name for file in files_beside(path) if is_file(file)])
        hint = f"; did you mean {shown(path.with_name(match))}?" if match else ""
        raise InputError(f"there is no experiment file {path.absolute()}{hint}")


def warn_of_unused(composition: Composition, resolver: Resolver, used: set[str]) -> None:
    """Warn of unused definitions that a given file or an override touches. Imported ones may go unused."""
    own = composition.given[1:] or composition.given  # the first of several is a base, as if imported
    for name, definition in composition.definitions.items():
        last = definition.layers[-1].origin
        # One without a class may be there just to hold anchors.
        meant = last.source.is_override or any(
            getattr(one, "entries", {}).keys() & {"class", "base"} for one in definition.layers
        )
        if (
            meant
            and name not in used
            and name not in resolver.used_definitions
            and (last.source in own or last.source.is_override)
        ):
            fix = f"use it as `^{name}`, or remove it"
            composition.report.warn(last, (name,), f"`{name}` is defined but never used", fix)
    load_root = resolver.peek(("load_root",))
    if load_root and load_root.origin.source.is_override and not resolver.uses_load_root:
        problem = "nothing in the experiment uses `$load_root$`"
        composition.report.warn(load_root.origin, ("load_root",), problem, "change the data paths themselves")
