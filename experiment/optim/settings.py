"""The optimizer and its learning rate."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat
from torch import nn
from torch.optim import Optimizer

from concern.config.bounds import Fraction
from concern.config.slots import Objection, Role, Supplied
from concern.errors import InputError, suggest
from concern.roles import LearningRate
from experiment.model.parameters import matching, sparse_parameters
from experiment.optim.kernels import choose_kernels
from experiment.optim.trial import OptimizerError, try_on_stand_ins

log = logging.getLogger("labrig")

Beta = Annotated[float, Field(ge=0, lt=1)]
RANGES = (
    ("lr", NonNegativeFloat),
    ("weight_decay", NonNegativeFloat),
    ("momentum", Fraction),
    ("eps", NonNegativeFloat | tuple[float | None, float]),
    ("betas", tuple[Beta, ...]),
)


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

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        is_ready_made = isinstance(getattr(arguments["optimizer"], "ready_made", None), Optimizer)
        if is_ready_made and arguments.get("parameter_groups"):
            problem = "a ready-made optimizer has its groups already"
            yield Objection("parameter_groups", problem, "give the optimizer's class, or remove this")

    def __post_init__(self) -> None:
        # `parameter_groups` name parts of the run's model, even where a Trainer optimizes only one part.
        self.whole_model: nn.Module | None = None
        self.made_for: dict[Optimizer, nn.Module] = {}

    def create_optimizer(self, model: nn.Module) -> Optimizer:
        """An optimizer, as the file describes it, for the trained parameters of `model`."""
        if isinstance(self.optimizer, Optimizer):
            return checked_ready_made(self.optimizer, model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not trained:
            raise InputError(f"{type(model).__name__} has no parameter to train; is all of it `frozen`?")
        groups = self.grouped(trained, model)
        if getattr(self.optimizer, "func", self.optimizer).__module__.startswith("torch."):
            try_on_stand_ins(self.optimizer, groups, sparse_parameters(model), self.check_groups)
        optimizer = self.optimizer(groups)
        self.check_groups(optimizer)
        for pattern, parameters in self.named_groups(model).items():
            if not self.made_for and not any(parameter.requires_grad for parameter in parameters):
                log.warning(
                    f"`parameter_groups`: all of `{pattern}` is frozen, so its options wait until it is not"
                )
        choose_kernels(optimizer, model)
        self.made_for[optimizer] = model
        return optimizer

    def check_groups(self, optimizer: Optimizer) -> None:
        for pattern, options in self.parameter_groups.items():
            check_options(pattern, options, optimizer.defaults)

    def grouped(self, parameters: list[nn.Parameter], model: nn.Module) -> list[dict[str, Any]]:
        """These parameters as an optimizer takes them. Those in none of `parameter_groups` come first."""
        groups = []
        for pattern, named in self.named_groups(model).items():
            if members := [parameter for parameter in parameters if parameter in named]:
                groups.append({**self.parameter_groups[pattern], "params": members})
                parameters = [parameter for parameter in parameters if parameter not in named]
        return [{"params": parameters}, *groups] if parameters else groups

    def named_groups(self, model: nn.Module) -> dict[str, set[nn.Parameter]]:
        whole = model if self.whole_model is None else self.whole_model
        named = dict(whole.named_parameters(remove_duplicate=False))
        groups: dict[str, set[nn.Parameter]] = {}
        for pattern in self.parameter_groups:
            matched = {named[name] for name in matching(pattern, named, "parameter_groups")}
            if not (own := matched.difference(*groups.values())):
                raise OptimizerError(f"`parameter_groups`: all of `{pattern}` is in an earlier group")
            groups[pattern] = own
        return groups


def checked_ready_made(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    """One that was made for another copy of the model would leave this one untrained."""
    known = set(model.parameters())
    if not all(parameter in known for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError(
            f"the ready-made {type(optimizer).__name__} holds parameters that are not the model's; "
            "give the model that it was made for, or give the optimizer's class"
        )
    return optimizer


def check_options(pattern: str, options: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Torch takes a group's options on trust."""
    for key, value in options.items():
        if key not in defaults:
            raise OptimizerError(
                f"`parameter_groups.{pattern}`: unknown key `{key}`; {suggest(key, defaults)}"
            )
        if type(defaults[key]) in (int, float) and not (type(value) in (int, float) and value >= 0):
            raise OptimizerError(
                f"`parameter_groups.{pattern}.{key}`: expected a number, at least 0, not `{value}`"
            )
