"""The optimizer and its learning rate."""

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
from experiment.model.parameters import matching
from experiment.optim.kernels import choose_kernels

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

    def create_optimizer(self, model: nn.Module) -> Optimizer:
        """An optimizer, as the file describes it, for the trained parameters of `model`."""
        if isinstance(self.optimizer, Optimizer):
            return checked_ready_made(self.optimizer, model)
        ungrouped = dict.fromkeys(parameter for parameter in model.parameters() if parameter.requires_grad)
        if not ungrouped:
            raise InputError(f"{type(model).__name__} has no parameter to train; is all of it `frozen`?")
        groups = []
        for parameters, options in self.named_groups(model if self.whole_model is None else self.whole_model):
            if members := [parameter for parameter in ungrouped if parameter in parameters]:
                groups.append({**options, "params": members})
                ungrouped = {parameter: None for parameter in ungrouped if parameter not in parameters}
        if ungrouped:
            groups.insert(0, {"params": list(ungrouped)})
        try:
            optimizer = self.optimizer(groups)
        except ValueError as error:
            if getattr(self.optimizer, "func", self.optimizer).__module__.startswith("torch."):
                raise InputError(f"`optimizer_args`: {error}") from None
            raise
        for pattern, options in self.parameter_groups.items():
            check_options(pattern, options, optimizer.defaults)
        choose_kernels(optimizer, model)
        return optimizer

    def named_groups(self, model: nn.Module) -> Iterator[tuple[set[nn.Parameter], dict[str, Any]]]:
        named = dict(model.named_parameters(remove_duplicate=False))
        taken = {parameter for parameter in named.values() if not parameter.requires_grad}
        for pattern, options in self.parameter_groups.items():
            parameters = {named[name] for name in matching(pattern, named, "parameter_groups")} - taken
            if not parameters:
                raise InputError(f"`parameter_groups`: all of `{pattern}` is frozen or in an earlier group")
            taken |= parameters
            yield parameters, options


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
            raise InputError(f"`parameter_groups.{pattern}`: unknown key `{key}`; {suggest(key, defaults)}")
        if type(defaults[key]) in (int, float) and not (type(value) in (int, float) and value >= 0):
            raise InputError(
                f"`parameter_groups.{pattern}.{key}`: expected a number, at least 0, not `{value}`"
            )
