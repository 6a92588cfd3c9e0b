"""Merging a mapping (`over`) into the mapping or list that it inherits from (`under`)."""

import re
from collections.abc import Callable
from dataclasses import replace

from concern.config.mistakes import Report
from concern.config.nodes import Entry, Items, KeyPath, Layers, Node, Scalar, Table, is_null
from concern.config.ready_made import is_ready_made_record
from concern.config.syntax import ARGUMENT_SUFFIXES
from concern.errors import suggest

INDEX = re.compile(r"-?\d{1,9}", re.ASCII)


def is_blank(node: Node) -> bool:
    """Return whether the value was left empty, as opposed to written as `null`."""
    return isinstance(node, Scalar) and node.is_null and not node.text


def stack_layers(under: Node, over: Node) -> Node:
    """Return a node that stands for `over` laid over `under`. A null simply removes the value beneath it."""
    if isinstance(over, Scalar) and over.is_null:
        return replace(over, removes_value=True)
    lower_layers = under.layers if isinstance(under, Layers) else [under]
    return Layers(over.origin, [*lower_layers, over])


def merge_tables(
    under: Table,
    over: Table,
    changes_class: Callable[[Node | None, Node | None], bool],
    path: KeyPath,
    report: Report,
) -> Table:
    """Return the mapping `under` with the keys of `over` laid over it.

    If `over` names another class, it replaces `under` altogether. If it changes the class of a key such as
    `optimizer`, the inherited `optimizer_args` are dropped.

    Args:
        changes_class: Returns whether an old and a new value name different classes.
    """
    if changes_class(under.get("class"), over.get("class")):
        return over
    # A description replaces the ready-made object.
    if is_ready_made_record(under) and "class" in over.entries:
        return over
    entries = dict(under.entries)
    for key, entry in over.entries.items():
        stem = key.removesuffix("_class")
        args_keys = [stem + suffix for suffix in ARGUMENT_SUFFIXES if stem + suffix in entries]
        if args_keys and changes_class(under.get(stem) or under.get(stem + "_class"), entry.node):
            if entry.key.origin.source.is_override:
                problem = f"another `{key}` drops the file's `{args_keys[0]}`"
                report.warn(entry.key.origin, (*path, key), problem, "give again any that should stay")
            for args_key in args_keys:
                del entries[args_key]
    for key, entry in over.entries.items():
        if key not in entries:
            entries[key] = entry
        elif is_blank(entry.node) and not is_blank(entries[key].node):
            problem = f"`{key}` is left empty, which would take away the value that it inherits"
            fix = "remove the key, or write `null` to mean that"
            report.add(entry.key.origin, (*path, key), problem, fix)
        else:
            entries[key] = Entry(entry.key, stack_layers(entries[key].node, entry.node))
    # The mapping keeps the origin where it was first written, since a missing argument belongs there.
    return Table(under.origin if under.entries else over.origin, entries, under.overridden_scalar)


def patch_items(
    under: Items, over: Table, class_name: Callable[[Node], str | None], path: KeyPath, report: Report
) -> Node:
    """Return the list `under` with the items changed that the keys of `over` name, by position or by class.

    Null removes an item, and the position after the last adds one.

    Args:
        class_name: Returns the name of an item's class, or None if the item names none.
    """
    if changes_call_arguments(under, over, class_name):
        name, arguments = under.items
        return Items(under.origin, [name, stack_layers(arguments, over)])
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
                other_names = [name for name in names if name and name != key]
                fix = suggest(key, other_names, "name the item by its position, from 0")
                report.add(entry.key.origin, (*path, key), problem, fix)
                continue
            index = names.index(key)
        if is_null(entry.node):
            items.pop(index, None)
        elif index in items:
            items[index] = stack_layers(items[index], entry.node)
        else:
            items[index] = entry.node
    return Items(under.origin, [items[index] for index in sorted(items)])


def changes_call_arguments(under: Items, over: Table, class_name: Callable[[Node], str | None]) -> bool:
    """Return whether `under` is like DB's `[Resize, {height: 736}]`, and `over` changes those arguments.

    The keys of `over` are arguments unless one is a position, or removes or changes the first item by its
    name.
    """
    if [type(item) for item in under.items] not in ([Scalar, Table], [Scalar, Layers]):
        return False
    if any(INDEX.fullmatch(key) for key in over.entries):
        return False
    name, arguments = under.items
    if class_name(arguments) is not None:  # The list holds two components.
        return False
    key = class_name(name) or ""
    change = over.get(key)
    if change is None or (isinstance(arguments, Table) and key in arguments.entries):
        return True
    return not (is_null(change) or isinstance(change, Table))
