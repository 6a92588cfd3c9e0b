"""The state of a hook or a Trainer that has no `state_dict`: the attributes that the run has changed."""

import logging
import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concern.errors import InputError
from concern.nested import leaves
from concern.tensors import map_tensors, tensors_in
from experiment.checkpoints.attribute_values import (
    CONTENT,
    Route,
    children_in,
    digest_of,
    find_states,
    is_storable,
    is_trained_matrix,
    memory_of,
    put_state,
    put_values,
    size_of,
)
from experiment.checkpoints.model_attributes import ModelAttributes
from experiment.checkpoints.values import from_storable, to_storable

log = logging.getLogger("labrig")

LARGE_MODULE_BYTES = 64 << 20


class AttributeState:
    """Saves and restores the attributes of an object, and of the user's own objects inside it.

    An attribute that still has the constructor's value is left out, so that an edit of the experiment file
    takes effect. So is one that only `before_train` has set, such as a time or a token, unless it has tensors
    or arrays. A secret, and what cannot be stored, such as an open file, is left for the object to remake.
    If the owner has made an unstorable object during training, its booleans are left out too, since one of
    them may say that the object exists already.

    Args:
        owner: The hook or the Trainer.
        model_attributes: The saver of the trained model's attributes. The owner's references to that model's
            tensors are not saved.
        other_objects: The run's other parts, which the owner may refer to, and which are saved elsewhere.
        ignored_names: The owner's attributes that are not looked at.
    """

    def __init__(
        self,
        owner: Any,
        model_attributes: ModelAttributes,
        other_objects: Iterable[Any],
        ignored_names: Collection[str] = (),
    ) -> None:
        self.owner = owner
        self.model_attributes = model_attributes
        self.model = model_attributes.model
        self.other_ids = {id(other) for other in other_objects if not is_storable(other)}
        self.ignored_names = ignored_names
        self.digests = {route: digest_of(state) for route, state in self.states().items()}
        self.resumed: dict[Route, dict[str, Any]] | None = None
        self.has_started = False
        self.first_unstorable_names: set[str] = set()
        # Other code may hold these tensors and arrays too, so those that stay are restored in place.
        self.first_arrays: weakref.WeakValueDictionary[Route, Any] = weakref.WeakValueDictionary()

    def attributes(self) -> dict[str, Any]:
        return {
            name: item for name, item in children_in(self.owner).items() if name not in self.ignored_names
        }

    def unstorable_names(self) -> set[str]:
        """Return the names of the attributes that are, or contain, an object such as a file or a module."""
        return {name for name, value in self.attributes().items() if not is_storable(value)}

    def states(self) -> dict[Route, Any]:
        """Return the state of each value inside the owner that a checkpoint can hold."""
        attributes = self.attributes()
        if not attributes:
            return {}
        model_memory = {memory_of(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        outer_ids = {*self.other_ids, *map(id, self.model.modules()), id(self.owner)}
        return dict(find_states((), attributes, outer_ids, model_memory))

    def state_dict(self) -> dict[Route, dict[str, Any]] | None:
        """Return each changed value's `state`, and how to put it back, or None if there are none."""
        if not self.has_started:
            return None
        has_made_objects = (
            self.model_attributes.has_new_functions() or self.unstorable_names() - self.first_unstorable_names
        )
        return {
            route: {
                "state": state,
                "on_cpu": [tensor.is_cpu for tensor in tensors_in(state)],
                "in_place": route in self.first_arrays and self.first_arrays[route] is state,
            }
            for route, state in self.states().items()
            if not (has_made_objects and isinstance(state, bool))
            and (route not in self.digests or self.digests[route] != digest_of(state))
        } or None

    def load_state_dict(self, state: dict[Route, dict[str, Any]]) -> None:
        """Restore the values whose holders exist already, so that `before_train` can use them."""
        self.resumed = state
        for route, entry in state.items():
            self.digests.pop(route, None)
            with suppress(Exception):  # `start` tries again, once `before_train` has run.
                self.restore(route, entry)

    def start(self) -> None:
        """After `before_train`, restore the values that it has made or reset.

        Then note which values only that method has set, since checkpoints leave those out.
        """
        resumed, self.resumed = self.resumed or {}, None
        lost = {route: entry["state"] for route, entry in resumed.items() if not self.restore(route, entry)}
        self.report_lost(lost)
        for route, state in self.states().items():
            has_arrays = any(isinstance(leaf, Tensor | np.ndarray) for _, leaf in leaves(state))
            if route not in resumed and (not has_arrays or self.is_other_model(route, state)):
                self.digests[route] = digest_of(state)
            if isinstance(state, Tensor | np.ndarray) and (
                route not in resumed or resumed[route]["in_place"]
            ):
                self.first_arrays[route] = state
        self.first_unstorable_names = self.unstorable_names()
        self.has_started = True

    def is_other_model(self, route: Route, state: Any) -> bool:
        """Return whether this is a large module, such as a teacher, with none of the trained weights.

        `before_train` will load that again, whereas a copy of the first weights could not be made later.
        """
        tensors = tensors_in(state)
        if route[-1] != CONTENT or sum(map(size_of, tensors)) < LARGE_MODULE_BYTES:
            return False
        trained = {digest_of(item.detach()) for item in self.model.parameters() if is_trained_matrix(item)}
        return trained.isdisjoint(map(digest_of, tensors))

    def restore(self, route: Route, entry: dict[str, Any]) -> bool:
        """Put a copy of a saved value back. Return False if the object that holds it is missing."""
        device = next((parameter.device for parameter in self.model.parameters()), None)
        devices = iter(["cpu" if on_cpu else device for on_cpu in entry["on_cpu"]])
        stored = to_storable(entry["state"], "")
        state = from_storable(map_tensors(stored, torch.clone))
        state = map_tensors(state, lambda tensor: tensor.to(next(devices)))
        holder = self.owner
        for step in route[:-1]:
            holder = children_in(holder).get(step)
        if entry["in_place"] and put_values(children_in(holder).get(route[-1]), state):
            return True
        return put_state(holder, route[-1], state)

    def report_lost(self, lost: dict[Route, Any]) -> None:
        """Warn of the saved states whose objects the owner made during training, and has yet to make again.

        Raise InputError if one of them holds results of training, as an optimizer or an averaged model does.
        """
        name = type(self.owner).__name__
        place = "build_optimizers" if hasattr(self.owner, "build_optimizers") else "before_train"
        cause = "during training, and a resume cannot make such an object"
        choice = f"To choose what is saved, give {name} `state_dict` and `load_state_dict`"
        shapes = {parameter.shape for parameter in self.model.parameters() if is_trained_matrix(parameter)}
        for route, state in lost.items():
            is_optimizer = isinstance(state, dict) and "param_groups" in state
            has_weights = shapes and shapes <= {tensor.shape for tensor in tensors_in(state)}
            if route[-1] == CONTENT and (is_optimizer or has_weights):
                raise InputError(
                    f"{name} made its `{route[0]}` {cause}; make it in `{place}` and resume again, and it "
                    f"gets its saved state. {choice}"
                )
        for attribute in dict.fromkeys(route[0] for route in lost):
            log.warning(f"{name} made its `{attribute}` {cause}, so that starts afresh. {choice}")
