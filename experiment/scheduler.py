"""The optimizer and its learning rate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import NonNegativeFloat
from torch import nn
from torch.optim import Optimizer

from concern.bounds import Fraction
from concern.errors import InputError, suggest
from concern.roles import LearningRate
from concern.slots import Role, Supplied
from experiment.parameters import matching

RANGES = (("lr", NonNegativeFloat), ("weight_decay", NonNegativeFloat), ("momentum", Fraction))


@dataclass(kw_only=True)
class OptimizerScheduler:
    """The optimizer and its learning rate.

    Args:
        optimizer: A name from torch.optim, or your own class, with its arguments under `optimizer_args`.
        learning_rate: A schedule; without one the optimizer's rate stays.
        parameter_groups: Optimizer arguments for the modules or parameters of each name, which may hold `*`.
            The first that matches wins, and a schedule keeps the ratios between their rates.
    """

    optimizer: Annotated[
        Callable[..., Optimizer], Role("optimizer", home="torch.optim"), Supplied(("params",), RANGES)
    ]
    learning_rate: LearningRate | None = None
    parameter_groups: dict[str, dict[str, Any]] = field(default_factory=dict)

    def create_optimizer(self, model: nn.Module) -> Optimizer:
        """An optimizer, as the file describes it, for the trained parameters of `model`."""
        parameters = dict(model.named_parameters())
        left = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        if not left:
            raise InputError("the model has no parameter to train")
        groups = []
        for pattern, options in self.parameter_groups.items():
            names = [name for name in matching(pattern, parameters, "parameter_groups") if name in left]
            if not names:
                raise InputError(f"`parameter_groups`: all of `{pattern}` is frozen or in an earlier group")
            groups.append({**options, "params": [left.pop(name) for name in names]})
        if left:
            groups.insert(0, {"params": list(left.values())})
        try:
            optimizer = self.optimizer(groups)
        except ValueError as error:
            if getattr(self.optimizer, "func", self.optimizer).__module__.startswith("torch."):
                raise InputError(f"`optimizer_args`: {error}") from None
            raise
        for pattern, options in self.parameter_groups.items():
            check_options(pattern, options, optimizer.defaults)
        return optimizer


def check_options(pattern: str, options: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Torch takes a group's options on trust."""
    for key, value in options.items():
        if key not in defaults:
            raise InputError(f"`parameter_groups.{pattern}`: unknown key `{key}`; {suggest(key, defaults)}")
        if type(defaults[key]) in (int, float) and not (type(value) in (int, float) and value >= 0):
            raise InputError(
                f"`parameter_groups.{pattern}.{key}`: expected a number, at least 0, not `{value}`"
            )
