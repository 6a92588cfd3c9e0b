"""Saving the state of the user's hooks and Trainer, which `before_train` may make or reset."""

import copy
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from concern.code_origin import is_user_class
from experiment.checkpoints.attribute_state import AttributeState
from experiment.checkpoints.attribute_values import digest_of
from experiment.checkpoints.components import ATTRIBUTES_SUFFIX, is_stateful
from experiment.checkpoints.model_attributes import ModelAttributes
from experiment.checkpoints.values import to_storable


class DeclaredState:
    """Saves and restores a hook that has a `state_dict`, and a `before_train` that might reset its state.

    A hook is restored before that method, so that it can use the state. It is restored again afterwards if
    the first attempt failed, or if the method has changed the state.
    """

    def __init__(self, hook: Any, name: str) -> None:
        self.hook = hook
        self.name = name
        self.resumed: Any = None
        self.loaded_digest: int | None = None
        self.has_started = False

    def state_dict(self) -> Any:
        return self.hook.state_dict() if self.has_started else None

    def load_state_dict(self, state: Any) -> None:
        self.resumed = state
        with suppress(Exception):  # `start` tries again, and lets the error through.
            self.hook.load_state_dict(copy.deepcopy(state))
            self.loaded_digest = digest_of(self.hook.state_dict())

    def start(self) -> None:
        """Restore the hook again if need be. Raise InputError if its state cannot be stored."""
        resumed, self.resumed = self.resumed, None
        if resumed is not None and (
            self.loaded_digest is None or self.loaded_digest != digest_of(self.hook.state_dict())
        ):
            self.hook.load_state_dict(resumed)
        to_storable(self.hook.state_dict(), f"{self.name}.state_dict()")
        self.has_started = True


class HookStates:
    """A hook that completes the restoring of the user's hooks. It must come after them.

    Args:
        components: The run's components that have a `state_dict`, by their keys in a checkpoint.
        hooks: The hooks of the experiment file.
        other_objects: The parts of the run to which a hook may refer.

    Attributes:
        components: The same components, and a stand-in for each hook that needs one.
    """

    def __init__(
        self,
        components: dict[str, Any],
        hooks: Iterable[Any],
        trainer: Any,
        model: nn.Module,
        other_objects: list[Any],
    ) -> None:
        hooks_by_id = {id(hook): hook for hook in hooks}
        self.states: dict[str, DeclaredState | AttributeState] = {
            name: DeclaredState(component, name)
            for name, component in components.items()
            if id(component) in hooks_by_id and hasattr(component, "before_train")
        }
        labrig_names = {
            name
            for base in type(trainer).__mro__
            if not is_user_class(base)
            for name in getattr(base, "__annotations__", ())
        }
        other_objects = [*other_objects, *hooks_by_id.values(), trainer]
        counts: Counter[str] = Counter()
        self.model_attributes = ModelAttributes(model)
        for owner in (*hooks_by_id.values(), trainer):
            if is_user_class(type(owner)) and not is_stateful(owner):
                name = type(owner).__name__
                key = f"{name}#{counts[name]}" if counts[name] else name
                counts[name] += 1
                ignored_names = labrig_names if owner is trainer else ()
                self.states[key + ATTRIBUTES_SUFFIX] = AttributeState(
                    owner, self.model_attributes, other_objects, ignored_names
                )
        self.components = components | self.states
        self.attribute_states = [state for state in self.states.values() if isinstance(state, AttributeState)]
        if self.attribute_states:
            self.components["the model" + ATTRIBUTES_SUFFIX] = self.model_attributes

    def before_train(self, trainer: Any) -> None:
        if self.attribute_states:
            # The model's values are restored only if a hook's were. Otherwise the hooks redo their changes.
            self.model_attributes.start(restores=any(state.resumed for state in self.attribute_states))
        for state in self.states.values():
            state.start()
