"""Finding the values inside an object that a checkpoint can hold, and putting them back."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concern.attributes import SCALAR_TYPES
from concern.code_origin import is_user_class
from concern.digests import digest
from concern.errors import InputError
from concern.nested import leaves
from concern.shards import is_sharded, local_shard
from concern.tensors import is_dense, map_tensors, tensors_in
from experiment.checkpoints.components import is_stateful
from experiment.checkpoints.model_attributes import is_secret_text
from experiment.checkpoints.values import to_storable

Route = tuple[Any, ...]  # These are the attribute names, keys and positions that lead to a value.
CONTENT = ()  # As the last step of a route, this stands for the state inside an object, such as a module.


def find_states(
    route: Route, children: dict[Any, Any], outer_ids: set[int], model_memory: set[int]
) -> Iterator[tuple[Route, Any]]:
    """Yield `(route, state)` for each storable value among or inside `children`, which are at `route`.

    The objects of `outer_ids` are skipped, and so are the tensors whose `memory_of` is in `model_memory`.
    """
    for step, value in children.items():
        if id(value) in outer_ids or isinstance(value, type):
            continue
        if isinstance(value, Tensor) and memory_of(value) in model_memory:
            continue
        if holds_secret(step, value):  # A dict's other items are still saved.
            yield from find_states((*route, step), children_in(value), outer_ids | {id(value)}, model_memory)
        elif (content := content_of(value)) is not None:
            if is_storable(content) and has_values(content):
                yield (*route, step, CONTENT), content
        elif is_storable(value) and not has_live_tensors(value, model_memory):
            yield (*route, step), value
        else:
            yield from find_states((*route, step), children_in(value), outer_ids | {id(value)}, model_memory)


def has_values(content: Any) -> bool:
    """Return whether a state has any values. That of a loss module or an unsized lazy module has none."""
    return bool(list(leaves(content))) and not any(map(nn.parameter.is_lazy, tensors_in(content)))


def holds_secret(name: Any, value: Any, depth: int = 4) -> bool:
    """Return whether the value of `name` is a secret, or a dict with one in its first `depth` levels."""
    if isinstance(value, dict):
        return depth > 0 and any(holds_secret(key, item, depth - 1) for key, item in value.items())
    return is_secret_text(str(name), value)


def children_in(value: Any) -> dict[Any, Any]:
    """Return the items of a container, or the attributes of a hook or another object of the user's.

    A dict whose keys are objects, such as parameters, gives its items by their positions.
    """
    if isinstance(value, dict):
        return value if has_plain_keys(value) else dict(enumerate(value.values()))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_followed = is_user_class(type(value)) or type(value).__name__ == "SimpleNamespace"
    return getattr(value, "__dict__", {}) if is_followed else {}


def has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return all(isinstance(leaf, SCALAR_TYPES) for _, leaf in leaves(list(mapping)))


def content_of(value: Any) -> Any:
    """Return the state of a value that must be restored in place, such as a module, or else None."""
    if is_stateful(value):
        return value.state_dict()
    if isinstance(value, nn.Parameter):
        return value.detach()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    return value.get_state() if isinstance(value, torch.Generator) else None


def put_state(holder: Any, step: Any, state: Any) -> bool:
    """Set the child of `holder` at `step`, or its CONTENT, to `state`. Return False if that is missing."""
    if step == CONTENT:
        return put_content(holder, state)
    current = children_in(holder).get(step)
    if type(current) is type(state) is list:  # Other code may hold the same list or dict.
        current[:] = state
    elif type(current) is type(state) is dict:
        current.clear()
        current.update(state)
    elif isinstance(holder, dict) and (holder or isinstance(step, str)) and has_plain_keys(holder):
        holder[step] = state
    elif isinstance(holder, dict | list) and step in children_in(holder):
        holder[list(holder)[step] if isinstance(holder, dict) else step] = state
    elif hasattr(holder, "__dict__") and isinstance(step, str):
        vars(holder)[step] = state
    else:
        return isinstance(holder, tuple) and digest_of(current) == digest_of(state)
    return True


def put_values(array: Any, values: Any) -> bool:
    """Write the values into a tensor or an array. Return False if they are of another kind or do not fit."""
    if type(array) is not type(values) or (array.shape, array.dtype) != (values.shape, values.dtype):
        return False
    try:
        with torch.no_grad():
            array[...] = values
    except (RuntimeError, ValueError):  # It is sparse, expanded or read-only.
        return False
    return True


def put_content(value: Any, state: Any) -> bool:
    """Load what `content_of` gave into `value`. Return False if `value` is not of a kind that has content."""
    if is_stateful(value):
        value.load_state_dict(state)
    elif isinstance(value, nn.Parameter):
        value.detach().copy_(state)
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState | torch.Generator):
        value.set_state(state)
    else:
        return False
    return True


def is_storable(value: Any) -> bool:
    try:
        to_storable(value, "")
    except (InputError, RecursionError):
        return False
    return True


def has_live_tensors(value: Any, model_memory: set[int]) -> bool:
    """Return whether a container has a parameter or one of the model's tensors, which no copy can replace."""
    keys = list(value) if isinstance(value, dict | set) else []
    return any(
        isinstance(tensor, nn.Parameter) or memory_of(tensor) in model_memory
        for tensor in tensors_in([value, keys])
    )


def memory_of(tensor: Tensor) -> int:
    """Return a number that a tensor has in common with its views, such as what `detach` gives."""
    if is_sharded(tensor) or not is_dense(tensor):
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_trained_matrix(parameter: Tensor) -> bool:
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter) and parameter.ndim > 1


def digest_of(state: Any) -> int:
    return digest(map_tensors(state, local_shard), thorough=True)
