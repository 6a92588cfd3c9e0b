"""Reading and changing the values inside the nested containers of a batch, a prediction or a state.

A container is a mapping, a list, a tuple or an instance of a dataclass. Any other value is a leaf.

    batch = {"x": x, "names": ["a", "b"]}
    dict(leaves(batch))  # {("x",): x, ("names", 0): "a", ("names", 1): "b"}
    dict(leaves(batch, is_leaf=is_sequence_without_tensors))  # {("x",): x, ("names",): ["a", "b"]}
    map_leaves(batch, lambda path, leaf: path[-1])  # {"x": "x", "names": [0, 1]}
    replace_at(batch, {("names",): Unreadable()})  # {"x": x, "names": <the placeholder>}

`concern.tensors` has similar functions that visit only tensors. `concern.attributes` looks inside any other
object.
"""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

KeyPath = tuple[Any, ...]  # the keys, field names and indices that lead from the outermost value to a leaf
IsLeaf = Callable[[Any], bool]


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def named_children(value: Any) -> dict[Any, Any] | None:
    """Return the items of a mapping, a named tuple or a dataclass by name, or None for any other value."""
    if isinstance(value, (dict, Mapping)):  # The check for dict comes first because it is much faster.
        return dict(value.items())
    if is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def children_of(value: Any) -> dict[Any, Any] | None:
    """Return the values directly inside a container, by name or by index, or None if `value` is a leaf."""
    if isinstance(value, (list, tuple)) and not is_named_tuple(value):
        return dict(enumerate(value))
    return named_children(value)


def with_children(container: Any, children: dict[Any, Any]) -> Any:
    """Return a copy of `container`, of the same type, whose values are replaced by `children`.

    `children` has the keys that `children_of` gives. The original container is not changed.
    """
    if isinstance(container, (list, tuple)):
        if is_named_tuple(container):
            return type(container)(*children.values())
        return type(container)(list(children.values()))
    if isinstance(container, (dict, MutableMapping)):
        mapping = copy.copy(container)  # This keeps its attributes, such as a state dict's `_metadata`.
        for key, child in children.items():
            mapping[key] = child
        return mapping
    if isinstance(container, Mapping):
        return read_only_mapping_with(container, children)
    instance = copy.copy(container)
    for name, child in children.items():
        object.__setattr__(instance, name, child)  # The dataclass may be frozen.
    return instance


def read_only_mapping_with(mapping: Any, items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a mapping of the same class as the read-only `mapping`, but with the values in `items`.

    If no value differs, `mapping` itself is returned. As in torch's `default_collate`, the result is a dict
    if the class cannot be built from one.
    """
    if all(map(operator.is_, mapping.values(), items.values())):
        return mapping
    try:
        return type(mapping)(items)
    except TypeError:
        return items


def leaves(value: Any, is_leaf: IsLeaf | None = None, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `(path, leaf)` for each leaf of a nested value. A leaf is any value but a container.

    For example, `{"a": [x]}` gives `(("a", 0), x)`. A container for which `is_leaf` is true counts as one
    leaf. `path` is put before every path.
    """
    children = None if is_leaf and is_leaf(value) else children_of(value)
    if children is None:
        yield path, value
        return
    for key, child in children.items():
        yield from leaves(child, is_leaf, (*path, key))


def map_leaves(
    value: Any, change: Callable[[KeyPath, Any], Any], is_leaf: IsLeaf | None = None, path: KeyPath = ()
) -> Any:
    """Return a copy of a nested value in which each leaf is replaced by `change(path, leaf)`.

    `path` is the leaf's key path, such as `("a", 0)`. A container for which `is_leaf` is true counts as one
    leaf.
    """
    children = None if is_leaf and is_leaf(value) else children_of(value)
    if children is None:
        return change(path, value)
    changed = {key: map_leaves(child, change, is_leaf, (*path, key)) for key, child in children.items()}
    return with_children(value, changed)


def replace_at(value: Any, replacements: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """Return a copy of a nested value in which the value at each path of `replacements` is replaced.

    A path, such as `("names", 0)`, may lead to a leaf or to a whole container. The other containers are
    copied, but their leaves are not. The argument `path` is the path of `value` itself, for the recursion.
    """
    if path in replacements:
        return replacements[path]
    children = children_of(value)
    if children is None:
        return value
    changed = {key: replace_at(child, replacements, (*path, key)) for key, child in children.items()}
    return with_children(value, changed)


class Unreadable:
    """A placeholder that raises TypeError on any use, to detect whether a model reads a batch entry.

    `on_read` is called before the error is raised, so a use is noticed even if the model catches the error.
    `isinstance` counts as a use, so put the placeholder into a batch after all other work on the batch.
    """

    def __init__(self, on_read: Callable[[], None] = lambda: None) -> None:
        """Store the function to call when the placeholder is used, just before it raises TypeError."""
        object.__setattr__(self, "on_read", on_read)

    def fail(self, *arguments: Any) -> NoReturn:
        """Report the use to `on_read`, and raise TypeError."""
        object.__getattribute__(self, "on_read")()
        raise TypeError("the model reads a value of the batch that is not a tensor")

    # Other uses, such as arithmetic, fail by themselves. `isinstance` asks for the attribute `__class__`.
    __getattribute__ = __bool__ = __len__ = __iter__ = __getitem__ = __index__ = __float__ = fail
    __eq__ = __ne__ = __hash__ = __repr__ = __format__ = fail  # type: ignore[assignment]
