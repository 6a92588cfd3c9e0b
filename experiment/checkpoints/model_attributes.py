"""What hooks set on a model outside its `state_dict`, such as a dropout rate.

A hook that gets its attributes back believes that its earlier work on the model is still in place.
"""

import gc
from inspect import ismethod
from typing import Any

from torch import nn

from concern.code_origin import is_labrig_class
from concern.masking import mask
from concern.secrets import is_secret

PLAIN_TYPES = (bool, int, float, str, type(None))
Place = tuple[str, str]  # These are the name of a module or a parameter, and the name of its attribute.


class ModelAttributes:
    """Saves the modules' plain attributes and the parameters' `requires_grad`, if the run has changed them.

    A value counts as changed if it differs from what the hooks' `before_train` left. A resume restores the
    values after that method has run.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.resumed: dict[Place, Any] = {}
        self.first_values: dict[Place, Any] | None = None
        self.first_objects: dict[str, list[int]] = {}
        self.first_function_count = 0

    def start(self, restores: bool) -> None:
        """Note the values that `before_train` has left, and then put the saved ones back if `restores`."""
        self.first_values = self.values()
        self.first_objects = {name: object_ids(module) for name, module in self.model.named_modules()}
        self.first_function_count = self.function_count()
        holders: dict[str, Any] = dict([*self.model.named_modules(), *self.model.named_parameters()])
        for (name, attribute), value in self.resumed.items():
            if restores and (name, attribute) in self.first_values:
                setattr(holders[name], attribute, value)

    def values(self) -> dict[Place, Any]:
        """Return the value of each public attribute that is a number, a flag or a text."""
        flags = {(name, "requires_grad"): item.requires_grad for name, item in self.model.named_parameters()}
        return flags | {
            (name, attribute): value
            for name, module in self.model.named_modules()
            for attribute, value in vars(module).items()
            if type(value) in PLAIN_TYPES and not attribute.startswith("_")
        }

    def state_dict(self) -> dict[Place, Any] | None:
        """Return the values that have changed, or None.

        Of a module that has replaced an object, such as a cached tensor, only floats and the mode are kept.
        Its other values may describe that object, which is not saved.
        """
        if self.first_values is None:
            return None
        modules = self.model.named_modules()
        caching = {name for name, module in modules if object_ids(module) != self.first_objects.get(name)}
        return {
            (name, attribute): value
            for (name, attribute), value in self.values().items()
            if value != self.first_values.get((name, attribute), value)
            and (name not in caching or type(value) is float or attribute == "training")
            and not is_secret_text(attribute, value)
        } or None

    def load_state_dict(self, state: dict[Place, Any]) -> None:
        self.resumed = state

    def has_new_functions(self) -> bool:
        """Return whether the run has given the model a function, such as a forward hook."""
        return self.function_count() > self.first_function_count

    def function_count(self) -> int:
        """Return how many functions the modules and the parameters hold, as attributes or in dicts."""
        values = [value for module in self.model.modules() for value in vars(module).values()]
        holders = values + gc.get_referents(*self.model.parameters())  # No attribute lists a tensor's hooks.
        items = [item for holder in holders if isinstance(holder, dict) for item in holder.values()]
        return sum(map(is_foreign_function, values + items))


def is_foreign_function(value: Any) -> bool:
    """Return whether this can be called, and is no method of labrig's, such as one that sends gradients."""
    return callable(value) and not (ismethod(value) and is_labrig_class(type(value.__self__)))


def object_ids(module: nn.Module) -> list[int]:
    return [id(value) for value in vars(module).values() if type(value) not in PLAIN_TYPES]


def is_secret_text(name: str, value: Any) -> bool:
    return isinstance(value, str) and (is_secret(name, value) or mask(value) != value)
