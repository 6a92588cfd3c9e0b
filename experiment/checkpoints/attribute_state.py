"""The state of a hook or a Trainer that has no `state_dict`: the attributes that the run has changed."""

import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concern.attributes import SCALAR_TYPES
from concern.code_origin import is_user_class
from concern.digests import digest
from concern.errors import InputError
from concern.masking import mask
from concern.nested import leaves
from concern.secrets import is_secret
from concern.shards import is_sharded, local_shard
from concern.tensors import is_dense, map_tensors, tensors_in
from experiment.checkpoints.components import is_stateful
from experiment.checkpoints.values import from_storable, to_storable

Route = tuple[Any, ...]  # These are the attribute names, keys and positions that lead to a value.
CONTENT = ()  # As the last step of a route, this stands for the state inside an object, such as a module.


class AttributeState:
    """Saves and restores the attributes of an object, and of the user's own objects inside it.

    An attribute that still has the constructor's value is left out, so that an edit of the experiment file
    takes effect. So is one that only `before_train` has set, such as a time or a token, unless it has tensors
    or arrays. A secret, and what cannot be stored, such as an open file, is left for the object to remake.

    Args:
        owner: The hook or the Trainer.
        model: The trained model. References to its tensors are no state of the owner's.
        other_objects: The run's other parts, which the owner may refer to, and which are saved elsewhere.
        ignored_names: The owner's attributes that are not looked at.
    """

    def __init__(
        self, owner: Any, model: nn.Module, other_objects: Iterable[Any], ignored_names: Collection[str] = ()
    ) -> None:
        self.owner = owner
        self.model = model
        self.other_ids = {id(other) for other in other_objects if not is_storable(other)}
        self.ignored_names = ignored_names
        self.digests = {route: digest_of(state) for route, state in self.states().items()}
        self.resumed: dict[Route, dict[str, Any]] | None = None
        self.has_started = False

    def states(self) -> dict[Route, Any]:
        """Return the state of each value inside the owner that a checkpoint can hold."""
        attributes = {
            name: value for name, value in children_in(self.owner).items() if name not in self.ignored_names
        }
        if not attributes:
            return {}
        model_memory = {memory_of(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        outer_ids = {*self.other_ids, *map(id, self.model.modules()), id(self.owner)}
        return dict(find_states((), attributes, outer_ids, model_memory))

    def state_dict(self) -> dict[Route, dict[str, Any]] | None:
        """Return each changed value's `state`, and whether each of its tensors was on the CPU, or None."""
        if not self.has_started:
            return None
        return {
            route: {"state": state, "on_cpu": [tensor.is_cpu for tensor in tensors_in(state)]}
            for route, state in self.states().items()
            if route not in self.digests or self.digests[route] != digest_of(state)
        } or None

    def load_state_dict(self, state: dict[Route, dict[str, Any]]) -> None:
        """Restore the attributes that have a place already, so that `before_train` can use them."""
        self.resumed = state
        for route, entry in state.items():
            self.digests.pop(route, None)
            with suppress(Exception):  # `start` tries again, once `before_train` has run.
                self.restore(route, entry)

    def start(self) -> None:
        """Restore what `before_train` has made or reset, and note which values only that method has set."""
        resumed, self.resumed = self.resumed or {}, None
        for route, entry in resumed.items():
            self.restore(route, entry)
        for route, state in self.states().items():
            has_arrays = any(isinstance(leaf, Tensor | np.ndarray) for _, leaf in leaves(state))
            if route not in resumed and not has_arrays:
                self.digests[route] = digest_of(state)
        self.has_started = True

    def restore(self, route: Route, entry: dict[str, Any]) -> None:
        """Put a copy of a saved value back. Raise InputError if the object that holds it is missing."""
        device = next((parameter.device for parameter in self.model.parameters()), None)
        devices = iter(["cpu" if on_cpu else device for on_cpu in entry["on_cpu"]])
        stored = to_storable(entry["state"], "")
        state = from_storable(map_tensors(stored, torch.clone))
        state = map_tensors(state, lambda tensor: tensor.to(next(devices)))
        holder = self.owner
        for step in route[:-1]:
            holder = children_in(holder).get(step)
        if not put_state(holder, route[-1], state):
            name = type(self.owner).__name__
            place = "build_optimizers" if hasattr(self.owner, "build_optimizers") else "before_train"
            raise InputError(
                f"{name} made its `{route[0]}` during training, and a resume cannot make such an object; "
                f"make it in `{place}` and resume again, and it gets its saved state. To choose what is "
                f"saved, give {name} `state_dict` and `load_state_dict`"
            )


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
            if is_storable(content):
                yield (*route, step, CONTENT), content
        elif is_storable(value) and not has_live_tensors(value, model_memory):
            yield (*route, step), value
        else:
            yield from find_states((*route, step), children_in(value), outer_ids | {id(value)}, model_memory)


def holds_secret(name: Any, value: Any, depth: int = 4) -> bool:
    """Return whether the value of `name` is a secret, or a dict with one in its first `depth` levels."""
    if isinstance(value, dict):
        return depth > 0 and any(holds_secret(key, item, depth - 1) for key, item in value.items())
    return isinstance(value, str) and (is_secret(str(name), value) or mask(value) != value)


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
    """Give `holder` the state for one of its children or for its CONTENT. Return False if it has no place."""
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


def digest_of(state: Any) -> int:
    return digest(map_tensors(state, local_shard), thorough=True)
