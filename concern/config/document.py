"""Running the stages of the language in order, from experiment files to a checked plan."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from concern.config.advice import hydra_override_hint
from concern.config.check import Checker
from concern.config.compose import ROOT, Composition, FileOrDict, is_file, sibling_files
from concern.config.context import CheckContext
from concern.config.mistakes import ConfigError, Mistake, Report
from concern.config.nodes import (
    KeyPath,
    Layers,
    ListNode,
    MappingNode,
    Node,
    Origin,
    PythonObject,
    Reference,
    Scalar,
    Source,
)
from concern.config.overrides import Override, apply_overrides, parse_override, python_override
from concern.config.plan import Call
from concern.config.registry import Registry
from concern.config.resolve import Resolver, definition_path
from concern.config.secret_values import SecretFinder
from concern.config.signature import signature_of, takes_flags
from concern.errors import InputError, nearest
from concern.file_kinds import describe_model_folder
from concern.files import display_path
from concern.masking import remember_environment

Peek = Callable[[KeyPath], Node | None]
Overrides = Sequence[str | Override] | Mapping[str, Any]


@dataclass
class Document:
    """An experiment that has passed the check.

    Args:
        plan: The tree of constructor calls that builds the experiment.
        definitions: The resolved definitions that are in use, by name.
        packages: The `package` entries, in a form that works from any folder.
        code: The user's Python files that were imported.
        takes_flags: Whether any component is a Configurable that receives the command-line flags as `cmd`.
        overridden: The layers that overrides and flags added to each definition, without their secrets.
        missing_secrets: The values that need a secret which the environment lacks.
    """

    plan: Call
    definitions: dict[str, Node]
    packages: list[str]
    code: list[Path]
    warnings: list[Mistake]
    takes_flags: bool
    overridden: dict[str, list[Node]]
    missing_secrets: list[Mistake]

    def require_secrets(self) -> None:
        """Raise ConfigError if the environment lacks any secret, for a command that needs them all."""
        if self.missing_secrets:
            raise ConfigError(self.missing_secrets)

    def tree(self) -> MappingNode:
        """Return the experiment as the mapping that config.yaml saves, without imports, `base` or `${}`."""
        origin = Origin(Source("resolved", ""))
        tree = MappingNode(origin)
        if self.packages:
            tree.put(
                "package", ListNode(origin, [Scalar(origin, name, quoted=True) for name in self.packages])
            )
        mappings = {name: node for name, node in self.definitions.items() if isinstance(node, MappingNode)}
        definitions: list[Node] = []
        for name, mapping in mappings.items():
            if name != ROOT:
                definition = MappingNode(origin).put("name", Scalar(mapping.origin, name, quoted=True))
                definition.entries |= mapping.entries
                definitions.append(definition)
        if definitions:
            tree.put("define", ListNode(origin, definitions))
        tree.entries |= mappings[ROOT].entries
        return tree

    def remember(self, *keys: str, text: str) -> None:
        """Set the value at the key path `keys` to `text` in the config.yaml that will be saved.

        The plan, from which this run's objects are built, does not change.
        """
        node = self.definitions[ROOT]
        for key in keys[:-1]:
            assert isinstance(node, MappingNode)
            if not isinstance(node.get(key), MappingNode | Reference):
                node.put(key, MappingNode(node.origin))
            child = node.entries[key].node
            node = self.definitions[child.name] if isinstance(child, Reference) else child
        assert isinstance(node, MappingNode)
        node.put(keys[-1], Scalar(node.origin, text, quoted=True))

    def forget(self, *keys: str) -> None:
        """Omit the value at the key path `keys` from the config.yaml that will be saved.

        A mapping that becomes empty is omitted too. The plan, from which this run's objects are built, keeps
        the value.
        """
        self.remove(self.definitions[ROOT], keys)

    def remove(self, node: Node | None, keys: KeyPath) -> bool:
        """Delete the value at the key path `keys` below `node`, with the mappings that this leaves empty.

        Return whether `node` is now an empty mapping that its parent should delete. A `^name` reference is
        never deleted in this way.
        """
        mapping = self.definitions[node.name] if isinstance(node, Reference) else node
        if not isinstance(mapping, MappingNode) or keys[0] not in mapping.entries:
            return False
        if len(keys) == 1 or self.remove(mapping.get(keys[0]), keys[1:]):
            del mapping.entries[keys[0]]
        return not mapping.entries and mapping is node


def load_document(
    files: Sequence[FileOrDict],
    root: type,
    registry: Registry,
    overrides: Overrides = (),
    shorthands: Callable[[Peek], Iterable[Override]] | None = None,
    later_overrides: Sequence[Overrides] = (),
    relocations: Mapping[Path, Callable[[str], str]] | None = None,
) -> Document:
    """Read, merge and check experiment files or dicts, and return the checked experiment.

    Later files override earlier ones. If there are mistakes, one ConfigError lists them all.

    Args:
        root: The class that the top-level keys describe.
        overrides: Strings such as `train.epochs=5`, or a dict of values by dotted key.
        shorthands: Returns the overrides that command-line flags translate to. It receives a function that
            looks up the experiment's value at a key path, since the translation may depend on such values.
        later_overrides: Sets of overrides that are applied after the flags, one set at a time.
        relocations: For each config.yaml of a run that may have been moved, a function that maps a path saved
            in that file to its current location.
    """
    for file in files:
        if isinstance(file, Path):
            require_file(file)
    report = Report()
    top_level_keys = signature_of(root).parameters
    composition = Composition(files, report, registry.recipes, registry.is_settings)
    for file, relocate in (relocations or {}).items():
        relocate_paths(composition, file.resolve(), relocate)
    apply_overrides(composition, read_overrides(overrides, composition), top_level_keys)
    is_same_class = partial(names_same_class, composition.packages, registry)
    takes_argument = partial(class_takes_argument, composition.packages, registry)
    if shorthands:
        with report.discarding_mistakes():
            flags = list(
                shorthands(Resolver(composition, top_level_keys, is_same_class, takes_argument).peek)
            )
        apply_overrides(composition, flags, top_level_keys)
    for override_set in later_overrides:
        apply_overrides(composition, read_overrides(override_set, composition), top_level_keys)
    resolver = Resolver(composition, top_level_keys, is_same_class, takes_argument)
    definitions = resolver.resolve()
    secrets = SecretFinder({definition_path(name): tree for name, tree in definitions.items()}, report)
    secrets.mark_secrets()
    override_layers = {
        name: [
            secrets.without_secrets(layer, definition_path(name))
            for layer in definition.layers
            if layer.origin.source.is_override
        ]
        for name, definition in composition.definitions.items()
    }
    for package in composition.packages:
        registry.add_package(package, report)
    remember_environment()  # A package may have set variables, as from a `.env` file.

    context = CheckContext(root, definitions, registry, report)
    checker = Checker(context)
    plan = checker.check_experiment()
    # Checking the unused definitions adds to all of these, so they are copied first.
    used_names = set(context.used_definitions)
    calls = list(checker.components.calls.values())
    missing_secrets = list(dict.fromkeys(context.missing_secrets))
    checker.check_unused_definitions()
    if report.mistakes:
        folders = [Path.cwd(), *(file.parent for file in files if isinstance(file, Path))]
        mistakes = [*report.mistakes.values(), *missing_secrets]
        raise ConfigError([with_hydra_hint(mistake, folders) for mistake in mistakes])
    warn_of_unused(composition, resolver, context.used_definitions)
    used_definitions = {name: node for name, node in definitions.items() if name in used_names}
    has_db_components = any(takes_flags(call.component) for call in calls)
    warnings = list(report.warnings.values())
    packages = list(reversed(registry.packages))
    return Document(
        plan,
        used_definitions,
        packages,
        registry.files,
        warnings,
        has_db_components,
        override_layers,
        missing_secrets,
    )


def class_takes_argument(packages: list[Scalar], registry: Registry, name: Scalar, key: str) -> bool:
    """Return whether the class that `name` refers to takes the argument `key`. This imports `packages`."""
    if isinstance(name, PythonObject) and not (inspect.isclass(name.value) or inspect.isroutine(name.value)):
        return False  # It is built already.
    for package in packages:
        registry.add_package(package, Report())  # A missing package is reported when the check adds it again.
    signatures = map(signature_of, registry.possible_classes(name)[:1])
    return all(signature.open or key in signature.parameters for signature in signatures)


def names_same_class(packages: list[Scalar], registry: Registry, first: Scalar, second: Scalar) -> bool:
    """Return whether two class names, such as `SGD` and `torch.optim.SGD`, refer to the same class.

    The names are looked up only if they differ but have the same last part. The lookup imports the
    experiment's `packages`.
    """
    if first.text == second.text:
        return True
    if re.split("[.:]", first.text)[-1] != re.split("[.:]", second.text)[-1]:
        return False
    for package in packages:
        registry.add_package(package, Report())  # A missing package is reported when the check adds it again.
    return registry.is_same_class(first, second)


def with_hydra_hint(mistake: Mistake, folders: list[Path]) -> Mistake:
    """If `mistake` is in a Hydra-style override, return it with a fix that shows labrig's syntax.

    Any other mistake is returned unchanged. This is done after the check, because `model=big` fails in
    several ways: `model` may be unknown, a section or a definition.
    """
    source = mistake.origin.source
    hint = hydra_override_hint(source.text, folders) if source.is_override else None
    return replace(mistake, fix=hint or mistake.fix)


def relocate_paths(composition: Composition, file: Path, relocate: Callable[[str], str]) -> None:
    """Update the paths that were written in `file`, the config.yaml of a run that may have been moved.

    The text of each scalar from that file is replaced, in place, by `relocate(text)`. A warning lists the
    texts that changed.
    """
    moved_paths: list[Scalar] = []
    queue: list[Node] = [*composition.packages, *composition.definitions.values()]
    visited: set[Node] = set()  # YAML's aliases share their nodes.
    for node in queue:
        if node in visited:
            continue
        visited.add(node)
        if isinstance(node, Layers):
            queue += node.layers
        elif isinstance(node, ListNode):
            queue += node.items
        elif isinstance(node, MappingNode):
            queue += [entry.node for entry in node.entries.values()]
        elif (
            isinstance(node, Scalar)
            and node.origin.source.path == file
            and (text := relocate(node.text)) != node.text
        ):
            node.text = text
            moved_paths.append(node)
    if moved_paths:
        places = ", ".join(dict.fromkeys(node.text for node in moved_paths))
        problem = f"the project was moved or copied, so these are used: {places}"
        composition.report.warn(moved_paths[0].origin, (), problem, "none, if those are the same files")


def read_overrides(overrides: Overrides, composition: Composition) -> list[Override]:
    """Parse overrides given as strings such as `train.epochs=5`, or as a dict.

    A malformed string is reported and left out.
    """
    if isinstance(overrides, Mapping):
        return [python_override(key, value, composition.python_reader) for key, value in overrides.items()]
    parsed = [
        parse_override(each, composition.budget) if isinstance(each, str) else each for each in overrides
    ]
    return [override for override in parsed if override]


def require_file(path: Path) -> None:
    """Raise InputError, with a suggestion if there is one, unless `path` is a file."""
    children = sibling_files(path / "runs")  # This lists the folder `path`; the name "runs" is arbitrary.
    if runs := sorted(child.name for child in children if child.name.startswith("version_")):
        raise InputError(
            f"{display_path(path)} is a folder of runs; name one, such as {display_path(path / runs[-1])}"
        )
    if not is_file(path):
        if children and (description := describe_model_folder(path)):
            raise InputError(f"{display_path(path)} {description}")
        match = nearest(path.name, [file.name for file in sibling_files(path) if is_file(file)])
        hint = f"; did you mean {display_path(path.with_name(match))}?" if match else ""
        raise InputError(f"there is no experiment file {path.absolute()}{hint}")


def warn_of_unused(composition: Composition, resolver: Resolver, used_names: set[str]) -> None:
    """Warn about unused definitions, and about a `load_root` override that nothing uses.

    Only definitions that an override or a directly given file sets are reported. An imported file may define
    more than the experiment uses.
    """
    # If several files are given, the first is a base for the rest, so it is treated like an imported file.
    variant_sources = composition.top_level_sources[1:] or composition.top_level_sources
    for name, definition in composition.definitions.items():
        last_origin = definition.layers[-1].origin
        if name in used_names or name in resolver.used_definitions:
            continue
        # A definition without a class may be there just to hold YAML anchors.
        has_class = any(
            isinstance(layer, MappingNode) and layer.entries.keys() & {"class", "base"}
            for layer in definition.layers
        )
        if last_origin.source.is_override or (has_class and last_origin.source in variant_sources):
            fix = f"use it as `^{name}`, or remove it"
            composition.report.warn(last_origin, (name,), f"`{name}` is defined but never used", fix)
    load_root = resolver.peek(("load_root",))
    if load_root and load_root.origin.source.is_override and not resolver.uses_load_root:
        problem = "nothing in the experiment uses `$load_root$`"
        composition.report.warn(load_root.origin, ("load_root",), problem, "change the data paths themselves")
