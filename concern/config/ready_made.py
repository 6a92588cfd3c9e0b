"""Checking and recording ready-made objects: instances that Python code gives as components."""

import datetime
import enum
import hashlib
import numbers
import re
from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

from concern.config.libraries import derives_from, imported_member, is_from_torch
from concern.config.nodes import MappingNode, Node, PythonObject, to_scalar
from concern.config.value_types import ANYTHING, ComponentType, ListType, ValueType
from concern.interval import Parsed

RECORD_KEYS = {"class", "ready_made", "fingerprint"}


def is_accepted(value: Any, value_type: ValueType) -> bool:
    """Return whether the Python object `value` matches `value_type` without any conversion."""
    if isinstance(value_type, ListType):
        wants_tensor = value_type.container is imported_member("torch", "tensor")
        return wants_tensor and derives_from(type(value), "torch", "Tensor")
    if not isinstance(value_type, ComponentType) or value_type.takes_class:
        return value_type is ANYTHING
    if value_type.methods is None:
        return isinstance(value, value_type.wanted) or (value_type.supplied is not None and callable(value))
    has_methods = [hasattr(value, method) for method in value_type.methods]
    return any(has_methods) if value_type.any_method_suffices else all(has_methods)


def as_plain_value(value: Any) -> Any:
    """Convert an object such as an array, a range, an enum or a dtype to a plain list or scalar.

    The result is the value that an experiment file would contain, or None if there is no such conversion.
    """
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


def ready_made_record(node: PythonObject) -> MappingNode:
    """Return the mapping that config.yaml stores for an object built in Python: its class and fingerprint."""
    values = {"class": node.text, "ready_made": True, "fingerprint": fingerprint(node.value)}
    mapping = MappingNode(node.origin)
    for key, value in values.items():
        mapping.put(key, to_scalar(value, node.origin))
    return mapping


def is_ready_made_record(node: Node) -> bool:
    """Return whether `node` is the mapping that a saved config.yaml has for an object built in Python."""
    return isinstance(node, MappingNode) and node.entries.keys() >= RECORD_KEYS


def fingerprint(value: Any) -> str:
    """Return a short hash of an object's visible properties, so that config.yaml changes if they do.

    The object is neither run nor iterated, and memory addresses are left out of the hash.
    """
    text = re.sub(r"0x[0-9a-fA-F]+", "", repr(fingerprint_inputs(value)))
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def fingerprint_inputs(value: Any) -> list[Any]:
    """Return the values whose `repr` goes into an object's fingerprint, such as its length and options."""
    inputs = []
    if hasattr(value, "state_dict") or hasattr(value, "keywords"):  # A functools.partial has `keywords`.
        inputs.append(value)
    if isinstance(value, Sized):
        with suppress(TypeError):  # An iterable dataset may have a `__len__` that raises.
            inputs.append(len(value))
    if isinstance(value, list):
        inputs += [*value[:1], *value[-1:]]
    elif is_from_torch(type(value)):
        # These are a loss's options, and the tensors of a TensorDataset, whose `repr` shows a few values.
        inputs += [getattr(value, name, None) for name in (*getattr(value, "__constants__", ()), "tensors")]
        if hasattr(value, "dataset"):  # The object is a Subset.
            inputs += fingerprint_inputs(value.dataset)
    return inputs
