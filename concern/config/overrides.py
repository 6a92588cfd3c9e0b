"""Overrides from the command line or from Python. Each becomes one more layer on top of the files."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from concern.config.compose import ROOT, Composition
from concern.config.mistakes import Budget
from concern.config.nodes import Entry, KeyPath, MappingNode, Node, Origin, Scalar, Source, to_scalar
from concern.config.python_reader import PythonReader, short_repr
from concern.config.yaml_reader import YamlReader


@dataclass(frozen=True)
class Override:
    """A new value for the setting at a key path."""

    path: KeyPath
    value: Node


def parse_override(text: str, budget: Budget) -> Override | None:
    """Parse an override such as `train.epochs=5`, or report a mistake and return None if it has another form.

    The value is read as YAML if it opens with a bracket or a quote.
    """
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
    """Return the override that sets the dotted path `key` to a Python value.

    Args:
        source: What messages call the override.
    """
    origin = Origin(Source(source, f"{key}={short_repr(value)}"), 1, len(key) + 2)
    path = split_path(key)
    return Override(path, reader.read(value, origin, key=path[-1]))


def flag_override(path: KeyPath, flag: str, value: Any) -> Override:
    """Return the override that sets the key at `path` to the value of a command-line flag.

    In the value, `^` and `$` are plain characters. The check later converts it to the type that the setting
    needs.
    """
    origin = Origin(Source("flag", f"{flag} {value}"), 1, len(flag) + 2)
    scalar = to_scalar(value, origin)
    scalar.literal = True
    return Override(path, scalar)


def split_path(key: str) -> KeyPath:
    """Return the keys of a dotted path. `a[0].b` and `a.0.b` both give ("a", "0", "b")."""
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", key.strip()).split("."))


def depth_of(override: Override) -> int:
    """Return the nesting depth of the value that an override changes, for applying outer changes first.

    An override of `class` counts as a change to the mapping that contains it.
    """
    if override.path[-1] == "class":
        return len(override.path) - 1
    return len(override.path)


def apply_overrides(
    composition: Composition, overrides: Iterable[Override], top_level_keys: Collection[str]
) -> None:
    """Add each override to the composition, as the top layer of the definition that its path starts at.

    Args:
        top_level_keys: The experiment's top-level keys.
    """
    # Changing a class drops the old arguments. So outer overrides are applied first, regardless of the order
    # in which they were typed.
    for override in sorted(overrides, key=depth_of):
        source = override.value.origin.source
        composition.assign_priority(source)
        name, path = split_at_definition(override.path, composition.definitions, top_level_keys)
        node = override.value
        key_origin = Origin(source)
        composition.budget.spend(key_origin, len(path), path)
        # The value is wrapped in a mapping for each key of the path, from the innermost outwards.
        for index in reversed(range(len(override.path) - len(path), len(override.path))):
            key = override.path[index]
            if source.name == "override":
                column = 1 + sum(len(outer_key) + 1 for outer_key in override.path[:index])
                key_origin = Origin(source, 1, column)
            node = MappingNode(key_origin, {key: Entry(Scalar(key_origin, key), node)})
        composition.definitions[name].layers.append(node)


def split_at_definition(
    path: KeyPath, definitions: Collection[str], top_level_keys: Collection[str]
) -> tuple[str, KeyPath]:
    """Return the name of the definition that the key path `path` starts at, and the rest of the path.

    A path that starts at no `define` entry belongs to ROOT, the experiment itself. If the first key is both a
    top-level key and a definition's name, the top-level key wins, unless the path starts with `define`. The
    exception is `task`: there the definition wins, since `task` is a natural name for one and the top-level
    key is seldom written.
    """
    if path[0] == "define" and len(path) > 1 and path[1] in definitions:
        return path[1], path[2:]
    if path[0] in definitions and (path[0] not in top_level_keys or path[0] == "task"):
        return path[0], path[1:]
    return ROOT, path
