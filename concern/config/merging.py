"""Merging a mapping (`over`) into the mapping or list that it inherits from (`under`)."""

import re
from collections.abc import Callable
from dataclasses import replace

from concern.config.mistakes import Report
from concern.config.nodes import Entry, Items, KeyPath, Layers, Node, Scalar, Table
from concern.config.ready_made import is_record
from concern.config.syntax import ARGUMENT_SUFFIXES
from concern.errors import suggest

ClassName = Callable[[Node], str | None]

INDEX = re.compile(r"-?\d{1,9}", re.ASCII)


def is_blank(node: Node) -> bool:
    return isinstance(node, Scalar) and node.null and not node.text


def layered(under: Node, over: Node) -> Node:
    if isinstance(over, Scalar) and over.null:
        return replace(over, unsets=True)
    beneath = under.layers if isinstance(under, Layers) else [under]
    return Layers(over.origin, [*beneath, over])


def merge_tables(under: Table, over: Table, class_name: ClassName, path: KeyPath, report: Report) -> Table:
    def changes(old: Node | None, new: Node | None) -> bool:
        before, after = (class_name(old), class_name(new)) if old and new else (None, None)
        if before is None or after is None:
            return False
        return not (f".{before}".endswith(f".{after}") or f".{after}".endswith(f".{before}"))

    if changes(under.get("class"), over.get("class")):
        return over
    if is_record(under) and "class" in over.entries:  # a description in place of a ready-made object
        return over
    entries = dict(under.entries)
    for key, entry in over.entries.items():
        stem = key.removesuffix("_class")
        beside = [stem + suffix for suffix in ARGUMENT_SUFFIXES if stem + suffix in entries]
        if beside and changes(under.get(stem) or under.get(stem + "_class"), entry.node):
            if entry.key.origin.source.is_override:
                problem = f"another `{key}` drops the file's `{beside[0]}`"
                report.warn(entry.key.origin, (*path, key), problem, "give again any that should stay")
            entries = {name: kept for name, kept in entries.items() if name not in beside}
    for key, entry in over.entries.items():
        if key in entries and is_blank(entry.node) and not is_blank(entries[key].node):
            problem = f"`{key}` is left empty, which would take away the value that it inherits"
            report.add(
                entry.key.origin, (*path, key), problem, "remove the key, or write `null` to mean that"
            )
            continue
        entries[key] = Entry(entry.key, layered(entries[key].node, entry.node)) if key in entries else entry
    # The mapping stays where it was first written: that is where a missing argument belongs.
    return Table(under.origin if under.entries else over.origin, entries, under.laid_over)


def is_named_call(node: Items) -> bool:
    """Whether this is like `[Resize, {height: 736}]`, where a key can only mean one of that mapping's."""
    kinds = [type(item) for item in node.items]
    if kinds not in ([Scalar, Table], [Scalar, Layers]):
        return False
    return "class" not in getattr(node.items[1], "entries", {})


def patch_items(under: Items, over: Table, class_name: ClassName, path: KeyPath, report: Report) -> Node:
    """Change items by position or class. Null removes an item, and the position after the last adds one."""
    if is_named_call(under) and not any(INDEX.fullmatch(key) or key[:1].isupper() for key in over.entries):
        return Items(under.origin, [under.items[0], layered(under.items[1], over)])
    items: dict[int, Node] = dict(enumerate(under.items))
    length = len(items)
    for key, entry in over.entries.items():
        if INDEX.fullmatch(key):
            index = int(key)
            if key.startswith("-"):
                index += length
            if not 0 <= index <= length:
                fix = f"positions count from 0, and {length} adds an item"
                report.add(entry.key.origin, (*path, key), f"the list has only {length} items", fix)
                continue
            if index == length:
                length += 1
        else:
            names = [class_name(item) for item in under.items]
            if names.count(key) != 1:
                problem = f"the list has {names.count(key) or 'no'} items of class `{key}`"
                others = [name for name in names if name and name != key]
                fix = suggest(key, others, "name the item by its position, from 0")
                report.add(entry.key.origin, (*path, key), problem, fix)
                continue
            index = names.index(key)
        if isinstance(entry.node, Scalar) and entry.node.null:
            items.pop(index, None)
        else:
            items[index] = layered(items[index], entry.node) if index in items else entry.node
    return Items(under.origin, [items[index] for index in sorted(items)])
