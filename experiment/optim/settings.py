"""The optimizer and its learning rate."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import nn
from torch.optim import Optimizer

from concern.config.bounds import Fraction
from concern.config.slots import Objection, Role, Supplied
from concern.errors import InputError, suggest
from concern.roles import LearningRate
from experiment.model.parameters import matching, sparse_parameters
from experiment.model.weights import first_few
from experiment.optim.kernels import choose_kernels
from experiment.optim.named_schedulers import NamedScheduler
from experiment.optim.trial import OptimizerError, located, try_on_stand_ins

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
class OptimizerSettings:
    """What describes one optimizer.

    Args:
        optimizer: A name from torch.optim, or your own class, with its arguments under `optimizer_args`.
        learning_rate: A schedule, or a scheduler of torch's kind; without one the optimizer's rate stays.
        parameter_groups: Optimizer arguments for the modules or parameters of each name, which may hold `*`.
            The first that matches wins, and a schedule keeps the ratios between their rates.
    """

    optimizer: (
        Annotated[
            Callable[..., Optimizer], Role("optimizer", home="torch.optim"), Supplied(("params",), RANGES)
        ]
        | None
    ) = None
    learning_rate: LearningRate | NamedScheduler | None = None
    parameter_groups: dict[str, dict[str, Any]] = field(default_factory=dict)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if isinstance(getattr(arguments.get("optimizer"), "ready_made", None), Optimizer):
            for key in ("parameter_groups", "parts", "parameters"):
                if arguments.get(key):
                    problem = "a ready-made optimizer has its groups already"
                    yield Objection(key, problem, "give the optimizer's class, or remove this")
        if arguments.get("parameter_groups") and not arguments.get("optimizer"):
            yield Objection("parameter_groups", "there is no `optimizer` to take these", "add one")
        schedule = getattr(arguments.get("learning_rate"), "ready_made", None)
        if schedule is not None and not hasattr(schedule, "get_learning_rate"):
            problem = "a ready-made scheduler is tied to its optimizer already"
            yield Objection(
                "learning_rate", problem, "give its class and arguments, or a function of `optimizer`"
            )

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
        optimizer = self.optimizer_for(trained, model)
        for pattern, parameters in self.named_groups(model).items():
            if not self.made_for and not any(parameter.requires_grad for parameter in parameters):
                log.warning(
                    f"`parameter_groups`: all of `{pattern}` is frozen, so its options wait until it is not"
                )
        self.made_for[optimizer] = model
        return optimizer

    def optimizer_for(self, parameters: list[nn.Parameter], model: nn.Module) -> Optimizer:
        if self.optimizer is None:
            raise OptimizerError(
                "no `optimizer` is named; add one, or make it in a Trainer's `build_optimizers`"
            )
        groups = self.grouped(parameters, model)
        if getattr(self.optimizer, "func", self.optimizer).__module__.startswith("torch."):
            try_on_stand_ins(self.optimizer, groups, sparse_parameters(model), self.check_groups)
        optimizer = self.optimizer(groups)
        self.check_groups(optimizer)
        choose_kernels(optimizer, model)
        return optimizer

    def require_groups_among(self, parameters: list[nn.Parameter], model: nn.Module) -> None:
        for pattern, named in self.named_groups(model).items():
            if named.isdisjoint(parameters):
                raise OptimizerError(
                    f"`parameter_groups`: all of `{pattern}` belongs to another optimizer; move it there"
                )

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


@dataclass(kw_only=True)
class OptimizerPart(OptimizerSettings):
    """An optimizer for a part of the model, or just a schedule for the Trainer's optimizer of this name.

    Args:
        parameters: Modules or parameters, by name or with `*`. The first part that matches wins.
        ndim: Of those, take only the parameters with this many dimensions.
        learning_rate: By default the part follows the main schedule.
    """

    parameters: Sequence[str] = ()
    ndim: NonNegativeInt | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        yield from OptimizerSettings.objections(arguments)
        if arguments.get("optimizer"):
            if not arguments.get("parameters"):
                yield Objection(None, "a part with an `optimizer` needs `parameters`", "list their names")
        elif arguments.get("parameters") or "ndim" in arguments or not arguments.get("learning_rate"):
            yield Objection(None, "the part needs `optimizer`", "add one, with its `parameters`")

    def choose_from(self, free: list[nn.Parameter], model: nn.Module) -> list[nn.Parameter]:
        """Frozen ones too: an optimizer passes over them until they are unfrozen."""
        named = dict(model.named_parameters(remove_duplicate=False))
        fitting = {one for one in free if self.ndim in (None, one.ndim)}
        chosen: set[nn.Parameter] = set()
        for pattern in self.parameters:
            try:
                matched = fitting.intersection(named[name] for name in matching(pattern, named, "parameters"))
            except InputError as error:
                raise OptimizerError(str(error)) from None
            if not matched:
                other = "" if self.ndim is None else f", or has not {self.ndim} dimensions"
                raise OptimizerError(f"`parameters`: all of `{pattern}` is in an earlier part{other}")
            chosen |= matched
        return [one for one in free if one in chosen]


@dataclass(kw_only=True)
class OptimizerScheduler(OptimizerSettings):
    """The optimizer and its learning rate.

    Args:
        parts: More optimizers by name, each for a part of the model. `optimizer` takes the rest.
    """

    parts: dict[Annotated[str, Field(min_length=1)], OptimizerPart] = field(default_factory=dict)

    required_unless: ClassVar = {"optimizer": ("parts", "trainer")}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.made_for_parts: dict[str, Optimizer] = {}

    def create_optimizers(self, model: nn.Module) -> dict[str, Optimizer]:
        """All that the file describes, by name. The main one has none."""
        rest = list(model.parameters())
        self.made_for_parts = {}
        for name, part in self.parts.items():
            if part.optimizer:
                with located("parts", name):
                    parameters = part.choose_from(rest, model)
                    part.require_groups_among(parameters, model)
                    self.made_for_parts[name] = part.optimizer_for(parameters, model)
                taken = set(parameters)
                rest = [one for one in rest if one not in taken]
        if not self.made_for_parts:
            return {"": self.create_optimizer(model)}
        if not any(one.requires_grad for one in model.parameters()):
            raise InputError(f"{type(model).__name__} has no parameter to train; is all of it `frozen`?")
        return self.optimizer_for_rest(rest, model) | self.made_for_parts

    def optimizer_for_rest(self, rest: list[nn.Parameter], model: nn.Module) -> dict[str, Optimizer]:
        trained = [one for one in rest if one.requires_grad]
        if self.optimizer is None:
            if left := set(trained):
                names = first_few([name for name, one in model.named_parameters() if one in left])
                raise OptimizerError(
                    f"no part has {names}; add `optimizer` for the rest, or list them as `frozen`"
                )
            return {}
        if not rest:
            log.warning("`parts` take every parameter, so `scheduler.optimizer` does nothing")
            return {}
        self.require_groups_among(rest, model)
        optimizer = self.optimizer_for(trained or rest, model)  # a hook may unfreeze them
        self.made_for[optimizer] = model
        return {"": optimizer}

    def require_parts_among(self, optimizers: dict[str, Optimizer]) -> None:
        """A Trainer subclass may have built others than the file expects."""
        for name, part in self.parts.items():
            with located("parts", name):
                if name not in optimizers:
                    fix = suggest(
                        name, filter(None, optimizers), "give the part `optimizer` and `parameters`"
                    )
                    raise OptimizerError(f"the Trainer builds no optimizer `{name}`; {fix}")
                if part.optimizer and optimizers[name] is not self.made_for_parts.get(name):
                    raise OptimizerError(
                        f"the Trainer builds its own optimizer `{name}`; keep only `learning_rate` here"
                    )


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
