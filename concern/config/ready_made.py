"""Checking and recording the objects that Python code gives in place of a component's description."""

import datetime
import enum
import hashlib
import numbers
import re
from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

from concern.config.libraries import derives_from, imported_member, is_from_torch
from concern.config.nodes import Node, PythonObject, Table, to_scalar
from concern.config.shapes import ANYTHING, ListShape, Shape, Slot
from concern.interval import Parsed

RECORD_KEYS = {"class", "ready_made", "fingerprint"}


def is_accepted(value: Any, shape: Shape) -> bool:
    """Return whether the object `value` can be passed, as it is, to an argument of this shape."""
    if isinstance(shape, ListShape):
        wants_tensor = shape.container is imported_member("torch", "tensor")
        return wants_tensor and derives_from(type(value), "torch", "Tensor")
    if not isinstance(shape, Slot) or shape.takes_class:
        return shape is ANYTHING
    if shape.methods is None:
        return isinstance(value, shape.wanted) or (shape.supplied is not None and callable(value))
    has_methods = [hasattr(value, method) for method in shape.methods]
    return any(has_methods) if shape.any_method_suffices else all(has_methods)


def as_plain_value(value: Any) -> Any:
    """Return what a file would write for an array, a range, an enum or a dtype, or else None."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence | set | frozenset):
        return list(value)
    if isinstance(value, enum.Enum):
        return value.value
    is_dtype_or_device = type(value) in (
        imported_member("torch", "dtype"),
        imported_member("torch", "device"),
    )
    if is_dtype_or_device or isinstance(value, Parsed | numbers.Number | datetime.timedelta | datetime.date):
        return str(value)
    return None


def ready_made_record(node: PythonObject) -> Table:
    """Return the mapping that config.yaml holds for a ready-made object: its class and a fingerprint."""
    values = {"class": node.text, "ready_made": True, "fingerprint": fingerprint(node.value)}
    table = Table(node.origin)
    for key, value in values.items():
        table.put(key, to_scalar(value, node.origin))
    return table


def is_ready_made_record(node: Node) -> bool:
    """Return whether `node` is the mapping that a saved config.yaml holds in place of a ready-made object."""
    return isinstance(node, Table) and node.entries.keys() >= RECORD_KEYS


def fingerprint(value: Any) -> str:
    """Return a short hash of what can be seen of an object without using it, so that a change shows."""
    text = re.sub(r"0x[0-9a-fA-F]+", "", repr(traits_of(value)))
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def traits_of(value: Any) -> list[Any]:
    """Return the values whose `repr` goes into an object's fingerprint, such as its length and options."""
    traits = []
    if hasattr(value, "state_dict") or hasattr(value, "keywords"):  # A functools.partial has `keywords`.
        traits.append(value)
    if isinstance(value, Sized):
        with suppress(TypeError):  # A stream may have `__len__` and refuse to answer.
            traits.append(len(value))
    if isinstance(value, list):
        traits += [*value[:1], *value[-1:]]
    elif is_from_torch(type(value)):
        # These are a loss's options, and the tensors of a TensorDataset, whose `repr` shows their corners.
        traits += [getattr(value, name, None) for name in (*getattr(value, "__constants__", ()), "tensors")]
        if hasattr(value, "dataset"):  # The object is a Subset.
            traits += traits_of(value.dataset)
    return traits
