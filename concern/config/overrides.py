"""Changes from the command line or from Python. Each is one more layer, as a variant file's values are."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from concern.config.compose import ROOT, Composition
from concern.config.mistakes import Budget
from concern.config.nodes import Entry, KeyPath, Node, Origin, Scalar, Source, Table, scalar_of
from concern.config.python_reader import PythonReader, in_brief
from concern.config.yaml_reader import YamlReader


@dataclass(frozen=True)
class Override:
    path: KeyPath
    value: Node


def parse_override(text: str, budget: Budget) -> Override | None:
    """Read `path=value`. The value is YAML if it opens with a bracket or a quote."""
    source = Source("override", text)
    key, equals, value = text.partition("=")
    path = split_path(key)
    if not equals or not all(path) or not value.strip():
        budget.report.add(Origin(source), (), "an override is `path=value`", "write it as `train.epochs=5`")
        return None
    if value.lstrip().startswith(("[", "{", '"', "'")):
        return Override(path, YamlReader(source, budget, start=len(key) + 1).read())
    return Override(path, Scalar(Origin(source, 1, len(key) + 2), value.strip()))


def python_override(key: str, value: Any, reader: PythonReader, source: str = "override") -> Override:
    origin, path = Origin(Source(source, f"{key}={in_brief(value)}"), 1, len(key) + 2), split_path(key)
    return Override(path, reader.read(value, origin, key=path[-1]))


def flag_override(path: KeyPath, flag: str, value: Any) -> Override:
    """What a flag stands for. Its text is taken as it is, and read as whatever the setting needs."""
    origin = Origin(Source("flag", f"{flag} {value}"), 1, len(flag) + 2)
    scalar = scalar_of(value, origin)
    scalar.literal = True
    return Override(path, scalar)


def split_path(key: str) -> KeyPath:
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", key.strip()).split("."))


def depth_of(override: Override) -> int:
    """How deep the changed value lies. Changing `class` changes the mapping that holds it."""
    if override.path[-1] == "class":
        return len(override.path) - 1
    return len(override.path)


def apply_overrides(composition: Composition, overrides: Iterable[Override], fields: Collection[str]) -> None:
    # A changed class drops its arguments, so outer changes go first, in whatever order they were typed.
    for override in sorted(overrides, key=depth_of):
        source = override.value.origin.source
        composition.rank(source)
        name, path = target(override.path, composition.definitions, fields)
        node, key_origin = override.value, Origin(source)
        composition.budget.spend(key_origin, len(path), path)
        for index, key in reversed(list(enumerate(path, len(override.path) - len(path)))):
            if source.name == "override":
                key_origin = Origin(source, 1, sum(len(outer) + 1 for outer in override.path[:index]) + 1)
            node = Table(key_origin, {key: Entry(Scalar(key_origin, key), node)})
        composition.definitions[name].layers.append(node)


def target(path: KeyPath, definitions: Collection[str], fields: Collection[str]) -> tuple[str, KeyPath]:
    """The definition that a path starts at, and the rest of it. A field wins unless `define.` leads."""
    if path[0] == "define" and len(path) > 1 and path[1] in definitions:
        return path[1], path[2:]
    if path[0] in definitions and path[0] not in fields:
        return path[0], path[1:]
    return ROOT, path
