"""Merging a mapping (`overlay`) into the mapping or list that it overrides (`inherited`)."""

import re
from collections.abc import Callable
from dataclasses import replace

from concern.config.mistakes import Report
from concern.config.nodes import Entry, KeyPath, Layers, ListNode, MappingNode, Node, Scalar, is_null
from concern.config.ready_made import is_ready_made_record
from concern.config.syntax import ARGUMENT_SUFFIXES, KEYS_THAT_KEEP_ARGUMENTS
from concern.errors import suggest

INDEX = re.compile(r"-?\d{1,9}", re.ASCII)


def is_blank(node: Node) -> bool:
    """Return whether the value was left empty, as opposed to written as `null`."""
    return isinstance(node, Scalar) and node.is_null and not node.text


def stack_layers(inherited: Node, overlay: Node) -> Node:
    """Return a Layers node with `overlay` on top of `inherited`, for the Resolver to merge later.

    If `overlay` is null, return a null that is marked as removing the inherited value.
    """
    if isinstance(overlay, Scalar) and overlay.is_null:
        return replace(overlay, removes_value=True)
    lower_layers = inherited.layers if isinstance(inherited, Layers) else [inherited]
    return Layers(overlay.origin, [*lower_layers, overlay])


def merge_mappings(
    inherited: MappingNode,
    overlay: MappingNode,
    changes_class: Callable[[Node | None, Node | None], bool],
    select_arguments: Callable[[Node, Node], tuple[Node, list[str]]],
    path: KeyPath,
    report: Report,
) -> MappingNode:
    """Return a copy of the mapping `inherited` with the keys of `overlay` merged into it.

    If `overlay` names another class, it replaces `inherited` altogether. If it changes the class of a key
    such as `optimizer`, the inherited `optimizer_args` are dropped. But an override that names only another
    optimizer keeps those of them that the new one takes, such as its rate.

    Args:
        changes_class: Returns whether an old and a new value name different classes.
        select_arguments: Takes a class's name and some arguments. It returns those of the arguments that the
            class takes, and the names of the others.
    """
    if changes_class(inherited.get("class"), overlay.get("class")):
        return overlay
    # `inherited` is the saved record of an object built in Python. A mapping with a `class` replaces it.
    if is_ready_made_record(inherited) and "class" in overlay.entries:
        return overlay
    entries = dict(inherited.entries)
    for key, entry in overlay.entries.items():
        stem = key.removesuffix("_class")
        args_keys = [stem + suffix for suffix in ARGUMENT_SUFFIXES if stem + suffix in entries]
        if args_keys and changes_class(inherited.get(stem) or inherited.get(stem + "_class"), entry.node):
            origin, args_key = entry.key.origin, args_keys[0]
            old_entry, *_ = [entries.pop(name) for name in args_keys]
            names_only_class = key in KEYS_THAT_KEEP_ARGUMENTS and overlay.entries.keys().isdisjoint(
                args_keys
            )
            if origin.source.is_override and names_only_class:
                arguments, dropped_keys = select_arguments(entry.node, old_entry.node)
                if getattr(arguments, "entries", None):
                    entries[args_key] = Entry(old_entry.key, arguments)
                if dropped_keys:
                    problem = f"this `{key}` does not take the file's `{'`, `'.join(dropped_keys)}`"
                    report.warn(origin, (*path, key), problem, f"any other `{args_key}` stay")
            elif origin.source.is_override or names_only_class:
                problem = f"another `{key}` drops the file's `{args_key}`"
                report.warn(origin, (*path, key), problem, "give again any that should stay")
    for key, entry in overlay.entries.items():
        if key not in entries:
            entries[key] = entry
        elif is_blank(entry.node) and not is_blank(entries[key].node):
            problem = f"`{key}` is left empty, which would take away the value that it inherits"
            fix = "remove the key, or write `null` to mean that"
            report.add(entry.key.origin, (*path, key), problem, fix)
        else:
            entries[key] = Entry(entry.key, stack_layers(entries[key].node, entry.node))
    # The mapping keeps the origin where it was first written, since a missing argument belongs there.
    return MappingNode(
        inherited.origin if inherited.entries else overlay.origin, entries, inherited.overridden_scalar
    )


def patch_list(
    inherited: ListNode,
    overlay: MappingNode,
    class_name: Callable[[Node], str | None],
    path: KeyPath,
    report: Report,
) -> Node:
    """Return a copy of the list `inherited` with the item changes that the mapping `overlay` describes.

    Each key of `overlay` selects an item by its index or its class name, as in `{0: …}` or `{Resize: …}`. A
    null value removes the item, and the index just past the end appends one.

    Args:
        class_name: Returns the name of an item's class, or None if the item names none.
    """
    if changes_call_arguments(inherited, overlay, class_name):
        name, arguments = inherited.items
        return ListNode(inherited.origin, [name, stack_layers(arguments, overlay)])
    items: dict[int, Node] = dict(enumerate(inherited.items))
    length = len(items)
    for key, entry in overlay.entries.items():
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
            names = [class_name(item) for item in inherited.items]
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
    return ListNode(inherited.origin, [items[index] for index in sorted(items)])


def changes_call_arguments(
    inherited: ListNode, overlay: MappingNode, class_name: Callable[[Node], str | None]
) -> bool:
    """Return whether `overlay` changes the arguments of a component written as `[Resize, {height: 736}]`.

    `inherited` must be a list of that form. The keys of `overlay` are then treated as arguments, like
    `{height: 640}`. They select list items instead if one is an index, or is the class name with a null or a
    mapping as its value. `class_name` returns the name of an item's class, if it has one.
    """
    if [type(item) for item in inherited.items] not in ([Scalar, MappingNode], [Scalar, Layers]):
        return False
    if any(INDEX.fullmatch(key) for key in overlay.entries):
        return False
    name, arguments = inherited.items
    if class_name(arguments) is not None:  # The list holds two components.
        return False
    key = class_name(name) or ""
    change = overlay.get(key)
    if change is None or (isinstance(arguments, MappingNode) and key in arguments.entries):
        return True
    return not (is_null(change) or isinstance(change, MappingNode))
