"""Writing resolved nodes as YAML that reads back as the same experiment, from any folder."""

import math
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import yaml

from concern.config import syntax
from concern.config.nodes import ListNode, MappingNode, Node, PythonObject, Reference, Scalar, interpret
from concern.masking import mask_source

PLAIN_TEXT = re.compile(r"[A-Za-z_/^][\w./^-]*", re.ASCII)


def saved_value(scalar: Scalar) -> Any:
    """Return the Python value to write to config.yaml for a scalar.

    That is the value that the check converted it to, if this is a bool, a number, a string or a path.
    Otherwise it is the value that the text has without an annotation.
    """
    value = scalar.checked_value
    if isinstance(value, PurePath):
        return str(value)
    return value if type(value) in (bool, int, float, str) else scalar.natural_value


def scalar_yaml(value: Any) -> str:
    """Return a single value as YAML. Text is quoted unless it is simple and reads back as the same text."""
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0]
    if PLAIN_TEXT.fullmatch(value) and interpret(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', width=math.inf, allow_unicode=True).rstrip("\n")


def written_form(node: Node) -> Node:
    """Return the node that config.yaml shows for a PythonObject. Return any other node unchanged."""
    return node.written_as if isinstance(node, PythonObject) and node.written_as else node


def inline_yaml(node: Node) -> str | None:
    """Return the node as one line of YAML, or None if it needs several.

    A scalar, a reference, a list of those and an empty mapping each take one line.
    """
    if isinstance(node, Reference):
        return f"^{node.name}"
    if isinstance(node, Scalar) and node.stored_text:
        return scalar_yaml(node.stored_text)
    if isinstance(node, Scalar):
        value = saved_value(node)
        return scalar_yaml(syntax.escape(value) if isinstance(value, str) else value)
    if isinstance(node, ListNode) and all(
        isinstance(written_form(item), Scalar | Reference) for item in node.items
    ):
        return "[" + ", ".join(str(inline_yaml(written_form(item))) for item in node.items) + "]"
    return "{}" if isinstance(node, MappingNode) and not node.entries else None


def yaml_lines(node: Node, shows_origins: bool) -> Iterator[str]:
    """Yield the lines of a list or a mapping in YAML's block style.

    Args:
        shows_origins: Whether each value gets a comment that says where it was written.
    """
    if isinstance(node, ListNode):
        children = [("-", written_form(item)) for item in node.items]
    else:
        assert isinstance(node, MappingNode)
        children = [(f"{key_yaml(entry.key)}:", written_form(entry.node)) for entry in node.entries.values()]
    for label, child in children:
        if (text := inline_yaml(child)) is not None:
            comment = f"  # {describe_origins(child)}" if shows_origins else ""
            yield f"{label} {text}{comment}"
            continue
        first_line, *other_lines = yaml_lines(child, shows_origins)
        if label == "-":
            yield f"- {first_line}"
        else:
            yield label
            yield f"  {first_line}"
        yield from (f"  {line}" for line in other_lines)


def key_yaml(key: Scalar) -> str:
    """Return a mapping's key as YAML, in quotes only where it needs them."""
    return (
        key.text if not key.quoted and re.fullmatch(r"[\w.]+", key.text, re.ASCII) else scalar_yaml(key.text)
    )


def describe_origins(node: Node) -> str:
    """Return where a value was written, such as `base.yaml:3:9`, for a comment in the YAML.

    The items of a list may come from several files or overrides, and each of those is named once.
    """
    items = node.items if isinstance(node, ListNode) else []
    origins = {part.origin.source: part.origin for part in [*reversed(items), node]}.values()
    places = [
        str(origin) if origin.source.path else f"{origin} {mask_source(origin.source.text)}".strip()
        for origin in origins
    ]
    return " ".join(", ".join(places).split())


def as_yaml(document: MappingNode, origins: bool = False) -> str:
    """Return `document` as YAML text. With `origins`, a comment says where each value was written."""
    return "".join(line + "\n" for line in yaml_lines(document, origins))
