"""The section `train.scheduler`, which describes the optimizers and their learning rates."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import nn
from torch.optim import Optimizer

from concern.config.bounds import Fraction
from concern.config.markers import Objection, Role, SuppliedArguments
from concern.config.plan import Call
from concern.errors import InputError, suggest
from concern.roles import LearningRate
from experiment.model.parameters import matching_names, sparse_parameters
from experiment.model.weights import first_few
from experiment.optim.dry_run import dry_run_optimizer
from experiment.optim.errors import OptimizerError, errors_under
from experiment.optim.kernels import choose_kernels
from experiment.optim.named_schedulers import NamedScheduler
from experiment.optim.own_rates import overruled_settings
from structure.joined import users_module

log = logging.getLogger("labrig")

Beta = Annotated[float, Field(ge=0, lt=1)]
# The config check requires an optimizer's arguments to lie in these ranges.
RANGES = (
    ("lr", NonNegativeFloat),
    ("weight_decay", NonNegativeFloat),
    ("momentum", Fraction),
    ("eps", NonNegativeFloat | tuple[float | None, float]),
    ("betas", tuple[Beta, ...]),
)


@dataclass(kw_only=True)
class OptimizerSettings:
    """The settings of one optimizer.

    Args:
        optimizer: A name from torch.optim, or your own class, with its arguments under `optimizer_args`.
        learning_rate: One of labrig's schedules, or a torch-style scheduler; without one the rate is
            constant.
        parameter_groups: Maps names of modules or parameters, which may contain `*`, to optimizer arguments.
            The first that matches wins, and a schedule keeps the ratios between their rates.
    """

    optimizer: (
        Annotated[
            Callable[..., Optimizer],
            Role("optimizer", home="torch.optim"),
            SuppliedArguments(("params",), RANGES),
        ]
        | None
    ) = None
    learning_rate: LearningRate | NamedScheduler | None = None
    parameter_groups: dict[str, dict[str, Any]] = field(default_factory=dict)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection for each key in an optimizer's settings that could have no effect.

        That happens if there is no `optimizer`, or if the optimizer or the scheduler is "ready-made": passed
        from Python as an instance instead of a class. It also happens if the schedule overrules the key.
        """
        optimizer, learning_rate = arguments.get("optimizer"), arguments.get("learning_rate")
        if isinstance(optimizer, Call) and isinstance(learning_rate, Call):
            yield from overruled_settings(optimizer, learning_rate)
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
        """Start with no record of which optimizer was created for which module."""
        self.whole_model: nn.Module | None = None
        self.made_for: dict[Optimizer, nn.Module] = {}  # the module that each optimizer was created for
        self.is_rate_used: bool | None = None  # whether a group has the optimizer's `lr`, once one is built

    def begin_run(self, model: nn.Module) -> None:
        """Remember the run's whole model. Call this before any optimizer is created.

        The names in `parameter_groups` refer to the whole model, even if a Trainer gives `create_optimizer`
        only one of its modules.
        """
        self.whole_model = model

    def create_optimizer(self, model: nn.Module) -> Optimizer:
        """Return the optimizer that the experiment describes, for the trainable parameters of `model`."""
        if isinstance(self.optimizer, Optimizer):
            require_made_for(self.optimizer, model)
            return self.optimizer
        optimizer = self.build_optimizer(require_trained_parameters(model), model)
        for pattern, parameters in self.parameters_by_pattern(model).items():
            if not self.made_for and not any(parameter.requires_grad for parameter in parameters):
                log.warning(
                    f"`parameter_groups`: all of `{pattern}` is frozen, so its options wait until it is not"
                )
        self.made_for[optimizer] = model
        return optimizer

    def build_optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> Optimizer:
        """Build the configured optimizer for these parameters of `model`, check it, and pick fast kernels."""
        if self.optimizer is None:
            raise OptimizerError(
                "no `optimizer` is named; add one, or make it in a Trainer's `build_optimizers`"
            )
        groups = self.split_into_groups(parameters, model)
        self.is_rate_used = self.is_rate_used or any("lr" not in group for group in groups)
        # A user's optimizer may depend on its parameters' shapes, or have side effects, so it is not tried.
        if getattr(self.optimizer, "func", self.optimizer).__module__.startswith("torch."):
            dry_run_optimizer(self.optimizer, groups, sparse_parameters(model), self.check_groups)
        optimizer = self.optimizer(groups)
        self.check_groups(optimizer)
        choose_kernels(optimizer, model)
        return optimizer

    def require_groups_among(self, parameters: list[nn.Parameter], model: nn.Module) -> None:
        """Raise OptimizerError if a pattern in `parameter_groups` matches none of `parameters`.

        `parameters` are those of one optimizer, in a run that splits the model among several.
        """
        for pattern, group_parameters in self.parameters_by_pattern(model).items():
            if group_parameters.isdisjoint(parameters):
                raise OptimizerError(
                    f"`parameter_groups`: all of `{pattern}` belongs to another optimizer; move it there"
                )

    def check_groups(self, optimizer: Optimizer) -> None:
        """Raise OptimizerError if `parameter_groups` has an option that this optimizer cannot take."""
        for pattern, options in self.parameter_groups.items():
            check_options(pattern, options, optimizer.defaults)

    def split_into_groups(self, parameters: list[nn.Parameter], model: nn.Module) -> list[dict[str, Any]]:
        """Return these parameters as a list of groups for an optimizer, following `parameter_groups`.

        The parameters that match no pattern come first, in a group with the optimizer's default options.
        """
        groups = []
        for pattern, group_parameters in self.parameters_by_pattern(model).items():
            if members := [parameter for parameter in parameters if parameter in group_parameters]:
                groups.append({**self.parameter_groups[pattern], "params": members})
                parameters = [parameter for parameter in parameters if parameter not in group_parameters]
        return [{"params": parameters}, *groups] if parameters else groups

    def parameters_by_pattern(self, model: nn.Module) -> dict[str, set[nn.Parameter]]:
        """Return the parameters that each pattern in `parameter_groups` matches. The first match wins.

        Patterns are matched against the names in the run's whole model. `model` is used only outside a run.
        """
        whole_model = model if self.whole_model is None else self.whole_model
        by_name = dict(whole_model.named_parameters(remove_duplicate=False))
        groups: dict[str, set[nn.Parameter]] = {}
        for pattern in self.parameter_groups:
            matches = {by_name[name] for name in matching_names(pattern, by_name, "parameter_groups")}
            if not (parameters := matches.difference(*groups.values())):
                raise OptimizerError(f"`parameter_groups`: all of `{pattern}` is in an earlier group")
            groups[pattern] = parameters
        return groups


@dataclass(kw_only=True)
class OptimizerPart(OptimizerSettings):
    """An optimizer for a part of the model, or just a schedule for the Trainer's optimizer of this name.

    Args:
        parameters: Modules or parameters, by name or with `*`. The first part that matches wins.
        ndim: Take only the matching parameters that have this many dimensions.
        learning_rate: By default the part follows the main schedule.
    """

    parameters: Sequence[str] = ()
    ndim: NonNegativeInt | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection unless the part has an `optimizer` with `parameters`, or only a schedule."""
        yield from OptimizerSettings.objections(arguments)
        if arguments.get("optimizer"):
            if not arguments.get("parameters"):
                yield Objection(None, "a part with an `optimizer` needs `parameters`", "list their names")
        elif arguments.get("parameters") or "ndim" in arguments or not arguments.get("learning_rate"):
            yield Objection(None, "the part needs `optimizer`", "add one, with its `parameters`")

    def choose_parameters(self, free_parameters: list[nn.Parameter], model: nn.Module) -> list[nn.Parameter]:
        """Return those of `free_parameters` that match this part's `parameters` patterns and `ndim`.

        `free_parameters` are the ones that no earlier entry of `scheduler.parts` has taken. Frozen parameters
        are included, since an optimizer skips them until they are unfrozen.
        """
        by_name = dict(model.named_parameters(remove_duplicate=False))
        candidates = {parameter for parameter in free_parameters if self.ndim in (None, parameter.ndim)}
        part_parameters: set[nn.Parameter] = set()
        for pattern in self.parameters:
            try:
                names = matching_names(pattern, by_name, "parameters")
            except InputError as error:
                raise OptimizerError(str(error)) from None
            matches = candidates.intersection(by_name[name] for name in names)
            if not matches:
                other_reason = "" if self.ndim is None else f", or has not {self.ndim} dimensions"
                raise OptimizerError(f"`parameters`: all of `{pattern}` is in an earlier part{other_reason}")
            part_parameters |= matches
        return [parameter for parameter in free_parameters if parameter in part_parameters]


@dataclass(kw_only=True)
class OptimizerScheduler(OptimizerSettings):
    """The optimizer and its learning rate.

    Args:
        parts: More optimizers by name, each for a part of the model. `optimizer` takes the rest.
    """

    parts: dict[Annotated[str, Field(min_length=1)], OptimizerPart] = field(default_factory=dict)

    required_unless: ClassVar = {"optimizer": ("parts", "trainer")}

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection for each key without effect, also in a part that follows the main schedule."""
        yield from OptimizerSettings.objections(arguments)
        schedule = arguments.get("learning_rate")
        if not isinstance(schedule, Call):
            return
        parts = [part.arguments for part in (arguments.get("parts") or {}).values()]
        followers = [part.get("optimizer") for part in parts if not part.get("learning_rate")]
        # labrig's schedules keep the ratios between the optimizers' rates, and overrule only the first rate.
        if not schedule.partial:
            followers = [] if arguments.get("optimizer") else followers[:1]
        for optimizer in followers:
            if isinstance(optimizer, Call):
                yield from overruled_settings(optimizer, schedule)

    def __post_init__(self) -> None:
        """Start with no optimizers built for `parts`, the parts of the model that have their own."""
        super().__post_init__()
        self.made_for_parts: dict[str, Optimizer] = {}

    def create_optimizers(self, model: nn.Module) -> dict[str, Optimizer]:
        """Return all the optimizers that the file describes, by name. The main one has the empty name."""
        rest = list(model.parameters())
        self.made_for_parts = {}
        for name, part in self.parts.items():
            if part.optimizer:
                with errors_under("parts", name):
                    parameters = part.choose_parameters(rest, model)
                    part.require_groups_among(parameters, model)
                    self.made_for_parts[name] = part.build_optimizer(parameters, model)
                part_parameters = set(parameters)
                rest = [parameter for parameter in rest if parameter not in part_parameters]
        if not self.made_for_parts:
            return {"": self.create_optimizer(model)}
        require_trained_parameters(model)
        return self.build_main_optimizer(rest, model) | self.made_for_parts

    def build_main_optimizer(self, rest: list[nn.Parameter], model: nn.Module) -> dict[str, Optimizer]:
        """Return `{"": optimizer}` for `rest`, the parameters that no entry of `scheduler.parts` has taken.

        Return an empty dict if no main optimizer is needed. Raise OptimizerError if trainable parameters
        remain and the experiment names no main `optimizer`.
        """
        trained_parameters = [parameter for parameter in rest if parameter.requires_grad]
        if self.optimizer is None:
            if orphans := set(trained_parameters):
                names = [name for name, parameter in model.named_parameters() if parameter in orphans]
                raise OptimizerError(
                    f"no part has {first_few(names)}; add `optimizer` for the rest, or list them as `frozen`"
                )
            return {}
        if not rest:
            raise OptimizerError(
                "`parts` take every parameter, so `optimizer` would do nothing; remove it, or set it to null"
            )
        self.require_groups_among(rest, model)
        # If all of the rest is frozen, it still gets an optimizer, since a hook may unfreeze it.
        optimizer = self.build_optimizer(trained_parameters or rest, model)
        self.made_for[optimizer] = model
        return {"": optimizer}

    def require_parts_among(self, optimizers: dict[str, Optimizer]) -> None:
        """Raise OptimizerError unless the Trainer has built an optimizer for each entry of `scheduler.parts`.

        If an entry describes an `optimizer`, the Trainer must use that one, and not build its own.
        """
        for name, part in self.parts.items():
            with errors_under("parts", name):
                if name not in optimizers:
                    fix = suggest(
                        name, filter(None, optimizers), "give the part `optimizer` and `parameters`"
                    )
                    raise OptimizerError(f"the Trainer builds no optimizer `{name}`; {fix}")
                if part.optimizer and optimizers[name] is not self.made_for_parts.get(name):
                    raise OptimizerError(
                        f"the Trainer builds its own optimizer `{name}`; keep only `learning_rate` here"
                    )


def require_trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the model's parameters that are not frozen. Raise InputError if there are none."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        name = type(users_module(model)).__name__
        raise InputError(f"{name} has no parameter to train; is all of it `frozen`?")
    return parameters


def require_made_for(optimizer: Optimizer, model: nn.Module) -> None:
    """Raise InputError if an optimizer that the user built holds a parameter that is not this model's.

    An optimizer that was made for another copy of the model would leave this one untrained.
    """
    model_parameters = set(model.parameters())
    if not all(model_parameters.issuperset(group["params"]) for group in optimizer.param_groups):
        raise InputError(
            f"the ready-made {type(optimizer).__name__} holds parameters that are not the model's; "
            "give the model that it was made for, or give the optimizer's class"
        )


def check_options(pattern: str, options: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Raise OptimizerError if an entry of `parameter_groups` has an unknown option or an invalid number.

    Torch validates an optimizer's `defaults`, but not the options of its groups. `pattern` is the entry's
    key, for the message.
    """
    for key, value in options.items():
        if key not in defaults:
            raise OptimizerError(
                f"`parameter_groups.{pattern}`: unknown key `{key}`; {suggest(key, defaults)}"
            )
        if type(defaults[key]) in (int, float) and not (type(value) in (int, float) and value >= 0):
            raise OptimizerError(
                f"`parameter_groups.{pattern}.{key}`: expected a number, at least 0, not `{value}`"
            )
