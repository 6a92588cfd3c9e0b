"""Learning-rate schedules. Steps are optimizer updates, and epochs count from 0."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from concern.config.markers import Objection
from concern.errors import InputError
from concern.roles import LearningRate
from experiment.run.scores import PlateauCounter, Scores


@dataclass(frozen=True)
class ScheduleDefaults:
    """The optimizer's rate and the run's length, for a schedule that has none of its own."""

    lr: float
    epochs: int | None
    steps: int | None


def with_inner_schedules(schedule: LearningRate | None) -> list[LearningRate]:
    """Return a list of the schedule and the schedules nested in it, the outermost first.

    Only a warm-up wraps another schedule. A linear warm-up into a cosine gives `[warmup, cosine]`.
    """
    if schedule is None:
        return []
    if isinstance(schedule, Warmup):
        return [schedule, *with_inner_schedules(schedule.origin_lr)]
    return [schedule]


@dataclass(kw_only=True)
class Schedule:
    """The base of the schedules that multiply a starting learning rate by a changing factor.

    Args:
        lr: The starting rate; by default the optimizer's.
    """

    lr: NonNegativeFloat | None = None

    def bind(self, defaults: ScheduleDefaults) -> None:
        """Fill in the settings that the experiment file left out, once the optimizer has been built."""
        if self.lr is None:
            self.lr = defaults.lr

    def get_learning_rate(self, epoch: int, step: int) -> float:
        assert self.lr is not None
        return self.lr * self.multiple(epoch, step)

    def multiple(self, epoch: int, step: int) -> float:
        """Return the factor by which the starting rate is multiplied at this epoch and step."""
        return 1.0

    def require_length(self, declared_length: int | None, run_length: int | None, unit: str) -> int:
        """Return the schedule's length in `unit` ("steps" or "epochs"), or raise InputError if it is unknown.

        The length that the experiment file declares for the schedule takes precedence over the run's length.
        """
        if not (length := declared_length or run_length):
            raise InputError(
                f"the run's length in {unit} is unknown; give {type(self).__name__} its `{unit}`"
            )
        return length


class ConstantLearningRate(Schedule):
    """The same rate throughout."""


@dataclass(kw_only=True)
class DecayLearningRate(Schedule):
    """lr × (1 − epoch / (epochs + 1)) ^ factor.

    Args:
        epochs: The length of the decay; by default the run's length.
        factor: The exponent.
    """

    epochs: PositiveInt | None = None
    factor: PositiveFloat = 0.9

    def bind(self, defaults: ScheduleDefaults) -> None:
        super().bind(defaults)
        self.length = self.require_length(self.epochs, defaults.epochs, "epochs")

    def multiple(self, epoch: int, step: int) -> float:
        return max(1 - epoch / (self.length + 1), 0) ** self.factor


@dataclass(kw_only=True)
class CosineLearningRate(Schedule):
    """Half a cosine from `lr` down to `min_lr`.

    Args:
        steps: The length of the decay; by default the run's length.
        min_lr: The rate at the end.
    """

    steps: PositiveInt | None = None
    min_lr: NonNegativeFloat = 0.0

    def bind(self, defaults: ScheduleDefaults) -> None:
        super().bind(defaults)
        self.length = self.require_length(self.steps, defaults.steps, "steps")

    def multiple(self, epoch: int, step: int) -> float:
        return (1 + math.cos(math.pi * min(step / self.length, 1))) / 2

    def get_learning_rate(self, epoch: int, step: int) -> float:
        return super().get_learning_rate(epoch, step) + self.min_lr * (1 - self.multiple(epoch, step))


@dataclass(kw_only=True)
class MultiStepLR(Schedule):
    """Multiply the rate by `gamma` at each milestone.

    Args:
        milestones: The epochs at which the rate is multiplied.
        gamma: The factor.
    """

    milestones: Sequence[NonNegativeInt]
    gamma: PositiveFloat = 0.1

    def multiple(self, epoch: int, step: int) -> float:
        return self.gamma ** sum(epoch >= milestone for milestone in self.milestones)


@dataclass(kw_only=True)
class PiecewiseConstantLearningRate:
    """A constant rate that changes at each boundary.

    Args:
        boundaries: The steps at which the rate changes, in increasing order.
        values: The rates, of which there is one more than there are boundaries.
    """

    boundaries: Sequence[NonNegativeInt]
    values: Sequence[NonNegativeFloat]

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection if the boundaries do not rise, or do not fit the number of values."""
        boundaries, values = arguments["boundaries"], arguments["values"]
        if len(values) != len(boundaries) + 1:
            problem = f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}"
            yield Objection("values", problem, "give one rate more than there are boundaries")
        if boundaries != sorted(boundaries):
            yield Objection("boundaries", "the boundaries do not rise", "sort them")

    def get_learning_rate(self, epoch: int, step: int) -> float:
        return self.values[bisect.bisect_right(self.boundaries, step)]


@dataclass(kw_only=True)
class Warmup:
    """The base of the warm-ups, which change the first steps of another schedule.

    Args:
        origin_lr: The schedule that follows; by default the optimizer's rate.
    """

    origin_lr: LearningRate = field(default_factory=ConstantLearningRate)


@dataclass(kw_only=True)
class WarmupLR(Warmup):
    """A warm-up at a low, constant rate.

    Args:
        steps: The length of the warm-up.
        warmup_lr: The rate during the warm-up.
    """

    steps: NonNegativeInt = 4000
    warmup_lr: NonNegativeFloat = 1e-5

    def get_learning_rate(self, epoch: int, step: int) -> float:
        return self.warmup_lr if step < self.steps else self.origin_lr.get_learning_rate(epoch, step)


@dataclass(kw_only=True)
class LinearWarmup(Warmup):
    """A warm-up that rises linearly to the rate of `origin_lr`.

    Args:
        steps: The length of the warm-up.
    """

    steps: PositiveInt

    def get_learning_rate(self, epoch: int, step: int) -> float:
        return self.origin_lr.get_learning_rate(epoch, step) * min((step + 1) / self.steps, 1)


@dataclass(kw_only=True)
class ReduceOnPlateau(Schedule, PlateauCounter):
    """Lower the rate when a validation score stops improving.

    Args:
        patience: The number of validations in a row without improvement that lowers the rate.
        factor: What the rate is then multiplied by.
        min_lr: The lowest rate.
    """

    patience: PositiveInt = 3
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    min_lr: NonNegativeFloat = 0.0

    reductions = 0

    def bind(self, defaults: ScheduleDefaults) -> None:
        """Take the optimizer's rate if needed, and raise InputError if `min_lr` would overrule the rate."""
        super().bind(defaults)
        if self.lr and self.min_lr > self.lr:
            raise InputError(
                f"ReduceOnPlateau's `min_lr` of {self.min_lr} would overrule the rate of {self.lr}; lower it"
            )

    def after_validation(self, trainer: Any, scores: Scores) -> None:
        """Lower the rate if this validation is the last of `patience` in a row without improvement."""
        if self.count_plateau(scores, trainer.step, trainer.settings.model_saver.best) >= self.patience:
            self.reductions += 1
            self.best.since = 0

    def get_learning_rate(self, epoch: int, step: int) -> float:
        return max(super().get_learning_rate(epoch, step) * self.factor**self.reductions, self.min_lr)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "reductions": self.reductions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.reductions = state["reductions"]
