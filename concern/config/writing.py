"""Resolved nodes as YAML that reads back as the same experiment, from any folder."""

import math
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import yaml

from concern.config import syntax
from concern.config.nodes import Items, Node, PythonObject, Reference, Scalar, Table, interpret

PLAIN_TEXT = re.compile(r"[A-Za-z_/^][\w./^-]*", re.ASCII)


def value_of(scalar: Scalar) -> Any:
    reading = scalar.reading
    if isinstance(reading, PurePath):
        return str(reading)
    return reading if type(reading) in (bool, int, float, str) else scalar.natural


def spell(value: Any) -> str:
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0]
    if PLAIN_TEXT.fullmatch(value) and interpret(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', width=math.inf, allow_unicode=True).rstrip("\n")


def written(node: Node) -> Node:
    return node.written_as if isinstance(node, PythonObject) and node.written_as else node


def inline(node: Node) -> str | None:
    """The node on one line, if it belongs on one."""
    if isinstance(node, Reference):
        return f"^{node.name}"
    if isinstance(node, Scalar):
        value = value_of(node)
        return spell(syntax.escape(value) if isinstance(value, str) else value)
    if isinstance(node, Items) and all(isinstance(written(item), Scalar | Reference) for item in node.items):
        return "[" + ", ".join(str(inline(written(item))) for item in node.items) + "]"
    return "{}" if isinstance(node, Table) and not node.entries else None


def lines_of(node: Node, origins: bool) -> Iterator[str]:
    if isinstance(node, Items):
        children = [("-", written(item)) for item in node.items]
    else:
        assert isinstance(node, Table)
        children = [(f"{spell_key(entry.key)}:", written(entry.node)) for entry in node.entries.values()]
    for label, child in children:
        if (text := inline(child)) is not None:
            comment = f"  # {where(child)}" if origins else ""
            yield f"{label} {text}{comment}"
            continue
        first, *rest = lines_of(child, origins)
        if label == "-":
            yield f"- {first}"
        else:
            yield label
            yield f"  {first}"
        yield from (f"  {line}" for line in rest)


def spell_key(key: Scalar) -> str:
    return key.text if not key.quoted and re.fullmatch(r"[\w.]+", key.text, re.ASCII) else spell(key.text)


def where(node: Node) -> str:
    """The origin of a value, or of those in a list that is written on one line."""
    items = node.items if isinstance(node, Items) else []
    origins = {one.origin.source: one.origin for one in [*reversed(items), node]}.values()
    places = [str(one) if one.source.path else f"{one} {one.source.text}".strip() for one in origins]
    return " ".join(", ".join(places).split())


def as_yaml(document: Table, origins: bool = False) -> str:
    return "".join(line + "\n" for line in lines_of(document, origins))
