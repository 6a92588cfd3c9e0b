"""Checking and recording the objects that Python code gives in place of a component's description."""

import datetime
import enum
import hashlib
import numbers
import re
from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

from concern.config.nodes import Node, PythonObject, Table, scalar_of
from concern.config.shapes import ANYTHING, Listed, Shape, Slot
from concern.interval import Parsed

RECORD_KEYS = {"class", "ready_made", "fingerprint"}


def is_accepted(value: Any, shape: Shape) -> bool:
    """Whether the object can be passed to an argument of this shape as it is."""
    if isinstance(shape, Listed):  # the shape of a `torch.Tensor` argument, among others
        return is_from_torch(shape.container) and is_from_torch(type(value)) and hasattr(value, "shape")
    if not isinstance(shape, Slot) or shape.uncalled:
        return shape is ANYTHING
    if shape.methods is None:
        return isinstance(value, shape.wanted) or (shape.supplied is not None and callable(value))
    present = [hasattr(value, method) for method in shape.methods]
    return any(present) if shape.any_method_suffices else all(present)


def is_from_torch(thing: Any) -> bool:
    return thing.__module__.partition(".")[0] == "torch"


def as_plain_value(value: Any) -> Any:
    """What a file would write for an array, a range, an enum or a dtype. None if there is no such thing."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence | set | frozenset):
        return list(value)
    if isinstance(value, enum.Enum):
        return value.value
    is_dtype_or_device = type(value).__module__ == "torch"
    if is_dtype_or_device or isinstance(value, Parsed | numbers.Number | datetime.timedelta | datetime.date):
        return str(value)
    return None


def record_of(node: PythonObject) -> Table:
    """What config.yaml holds for the object."""
    values = {"class": node.text, "ready_made": True, "fingerprint": fingerprint(node.value)}
    table = Table(node.origin)
    for key, value in values.items():
        table.put(key, scalar_of(value, node.origin))
    return table


def is_record(node: Node) -> bool:
    return isinstance(node, Table) and node.entries.keys() >= RECORD_KEYS


def fingerprint(value: Any) -> str:
    """A hash of what can be seen of an object without using it, to tell of a change."""
    text = re.sub(r"0x[0-9a-fA-F]+", "", repr(traits_of(value)))
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def traits_of(value: Any) -> list[Any]:
    traits = []
    if hasattr(value, "state_dict") or hasattr(value, "keywords"):  # the second is a functools.partial
        traits.append(value)
    if isinstance(value, Sized):
        with suppress(TypeError):  # a stream may have `__len__` and refuse to answer
            traits.append(len(value))
    if isinstance(value, list):
        traits += [*value[:1], *value[-1:]]
    elif is_from_torch(type(value)):
        # A loss's options, and the tensors of a TensorDataset, of which `repr` shows the corners.
        traits += [getattr(value, name, None) for name in (*getattr(value, "__constants__", ()), "tensors")]
        if hasattr(value, "dataset"):  # a Subset
            traits += traits_of(value.dataset)
    return traits
