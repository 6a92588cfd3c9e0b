"""Following one validation score over a run."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeFloat

from concern.errors import InputError, suggest
from experiment.run.directions import Mode, natural_mode

log = logging.getLogger("labrig")

Scores = dict[str, dict[str, float]]


def find_score(metric: str, scores: Scores) -> tuple[str, str]:
    """The loader and the metric that `loader/metric` names. A metric alone is the first loader's."""
    names = {f"{loader}/{name}": (loader, name) for loader, metrics in scores.items() for name in metrics}
    first_loader = next(iter(scores))
    for name in (metric, f"{first_loader}/{metric}"):
        if name in names:
            return names[name]
    choices = [*sorted(names), *scores[first_loader]]
    raise InputError(f"`monitor`: validation gives no `{metric}`; {suggest(metric, choices)}")


@dataclass
class BestScore:
    """The best value of a metric so far."""

    metric: str | None = None  # as `loader/metric`
    mode: Mode | None = None
    value: float | None = None
    step: int | None = None
    since: int = 0  # validations without improvement
    # What the metrics themselves say of their scores. Each validation sets it anew, so it is not saved.
    declared_modes: dict[str, Mode] = field(default_factory=dict, compare=False)

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "declared_modes"}

    def direction_of(self, name: str) -> Mode | None:
        return self.declared_modes.get(name) or natural_mode(name)

    def update(
        self, scores: Scores, step: int, metric: str, mode: Mode | None, follower: str, margin: float = 0
    ) -> bool:
        """Whether these scores beat the best by more than `margin`. `follower` is named in messages."""
        loader, name = find_score(metric, scores)
        metric, value = f"{loader}/{name}", scores[loader][name]
        known_mode = mode or self.direction_of(name)
        mode = known_mode or "max"
        if (metric, mode) != (self.metric, self.mode):  # the first validation, or the file has changed
            message = f"{follower} follows the {'highest' if mode == 'max' else 'lowest'} {metric}"
            if not known_mode:
                message += "; its name does not tell which is better, so set `mode: min` if that is wrong"
            if self.metric:
                message += f"; the record of {self.metric} starts afresh"
            log.info(message)
            self.metric, self.mode, self.value, self.step, self.since = metric, mode, None, None, 0
        if math.isfinite(value) and self.gain(value) > margin:
            self.value, self.step, self.since = value, step, 0
            return True
        self.since += 1
        return False

    def gain(self, value: float) -> float:
        if self.value is None:
            return math.inf
        return value - self.value if self.mode == "max" else self.value - value


@dataclass(kw_only=True)
class PlateauCounter:
    """Counts validations without improvement.

    Args:
        monitor: `metric` or `loader/metric`; by default the one that `best` follows.
        mode: Whether `max` or `min` is better; by default as the metric says, or judged from its name.
        min_delta: A smaller gain is no improvement.
    """

    monitor: str | None = None
    mode: Mode | None = None
    min_delta: NonNegativeFloat = 0

    def __post_init__(self) -> None:
        self.best = BestScore()

    def count_plateau(self, scores: Scores, step: int, run_best: BestScore) -> int:
        """Take in a validation, and return how many in a row have brought no improvement."""
        metric, mode = self.monitor or str(run_best.metric), self.mode
        if find_score(metric, scores) == find_score(str(run_best.metric), scores):
            mode = mode or run_best.mode
        self.best.declared_modes = run_best.declared_modes
        self.best.update(scores, step, metric, mode, type(self).__name__, self.min_delta)
        return self.best.since

    def state_dict(self) -> dict[str, Any]:
        return {"record": self.best.record()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = BestScore(**state["record"])
