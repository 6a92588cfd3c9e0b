"""What it means to lay one mapping over a mapping or a list."""

import re
from collections.abc import Callable
from dataclasses import replace

from concern.config.mistakes import Report
from concern.config.nodes import Entry, Items, KeyPath, Layers, Node, Scalar, Table
from concern.config.syntax import ARGUMENT_SUFFIXES
from concern.errors import suggest

ClassName = Callable[[Node], str | None]

INDEX = re.compile(r"-?\d{1,9}", re.ASCII)


def layered(under: Node, over: Node) -> Node:
    if isinstance(over, Scalar) and over.null:
        return replace(over, unsets=True)
    return Layers(over.origin, [*(under.layers if isinstance(under, Layers) else [under]), over])


def merge_tables(under: Table, over: Table, class_name: ClassName) -> Table:
    def changes(old: Node | None, new: Node | None) -> bool:
        names = (class_name(old), class_name(new)) if old and new else (None, None)
        return None not in names and names[0] != names[1]

    if changes(under.get("class"), over.get("class")):
        return over
    entries = dict(under.entries)
    for key, entry in over.entries.items():
        stem = key.removesuffix("_class")
        beside = [stem + suffix for suffix in ARGUMENT_SUFFIXES if stem + suffix in entries]
        if beside and changes(under.get(stem) or under.get(stem + "_class"), entry.node):
            entries = {name: kept for name, kept in entries.items() if name not in beside}
    for key, entry in over.entries.items():
        entries[key] = Entry(entry.key, layered(entries[key].node, entry.node)) if key in entries else entry
    # The mapping stays where it was first written: that is where a missing argument belongs.
    return Table(under.origin if under.entries else over.origin, entries, under.laid_over)


def patch_items(under: Items, over: Table, class_name: ClassName, path: KeyPath, report: Report) -> Node:
    """Change items by position or class. Null removes an item, and the position after the last adds one."""
    items: dict[int, Node] = dict(enumerate(under.items))
    length = len(items)
    for key, entry in over.entries.items():
        if INDEX.fullmatch(key):
            index = int(key) + length * key.startswith("-")
            if not 0 <= index <= length:
                fix = f"positions count from 0, and {length} adds an item"
                report.add(entry.key.origin, (*path, key), f"the list has only {length} items", fix)
                continue
            length += index == length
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
