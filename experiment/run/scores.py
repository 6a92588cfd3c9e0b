"""Tracking the best value of a validation score over a run."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeFloat

from concern.errors import InputError, suggest
from experiment.run.directions import Mode

log = logging.getLogger("labrig")

Scores = dict[str, dict[str, float]]  # by the loader's name, and then by the metric's


def find_score(metric: str, scores: Scores) -> tuple[str, str]:
    """Return the `(loader, metric)` keys in `scores` of the score that a `monitor` setting names.

    The name is `loader/metric`, or just `metric` for a score of the first loader. Raise InputError if there
    is no such score.
    """
    full_names = {
        f"{loader}/{name}": (loader, name) for loader, metrics in scores.items() for name in metrics
    }
    first_loader = next(iter(scores))
    for full_name in (metric, f"{first_loader}/{metric}"):
        if full_name in full_names:
            return full_names[full_name]
    choices = [*sorted(full_names), *scores[first_loader]]
    raise InputError(f"`monitor`: validation gives no `{metric}`; {suggest(metric, choices)}")


@dataclass
class BestScore:
    """The best value of a metric so far, and the step that reached it."""

    metric: str | None = None  # as `loader/metric`
    mode: Mode | None = None
    value: float | None = None
    step: int | None = None
    since: int = 0  # the number of validations without improvement
    # The default mode of each monitored metric, by name. Each validation sets this, so it is not saved.
    declared_modes: dict[str, Mode] = field(default_factory=dict, compare=False)

    def record(self) -> dict[str, Any]:
        """Return the fields that a checkpoint holds."""
        return {key: value for key, value in vars(self).items() if key != "declared_modes"}

    def direction_of(self, name: str) -> Mode | None:
        """Return the default mode, `max` or `min`, of a monitored metric, or None if it has no default.

        The default applies when the experiment file sets no `mode`.
        """
        return self.declared_modes.get(name)

    def update(
        self, scores: Scores, step: int, metric: str, mode: Mode | None, monitored_by: str, margin: float = 0
    ) -> bool:
        """Record a validation's scores, and return whether `metric` beats its best by more than `margin`.

        The best value is reset if the metric or its mode has changed.

        Args:
            mode: `max` or `min`, as the experiment file sets it, or None for the metric's default.
            monitored_by: The name, for the log, of what monitors the metric, such as early stopping.
        """
        loader, name = find_score(metric, scores)
        metric, value = f"{loader}/{name}", scores[loader][name]
        mode = mode or self.declared_modes[name]
        if (metric, mode) != (self.metric, self.mode):
            message = f"{monitored_by} follows the {'highest' if mode == 'max' else 'lowest'} {metric}"
            if self.metric:
                message += f"; the record of {self.metric} starts afresh"
            log.info(message)
            self.metric, self.mode = metric, mode
            self.value = self.step = None
            self.since = 0
        if math.isfinite(value) and self.gain(value) > margin:
            self.value, self.step = value, step
            self.since = 0
            return True
        self.since += 1
        return False

    def gain(self, value: float) -> float:
        """Return by how much `value` is better than the best so far, or infinity if there is no best yet."""
        if self.value is None:
            return math.inf
        return value - self.value if self.mode == "max" else self.value - value


@dataclass(kw_only=True)
class PlateauCounter:
    """Counts the validations in which a score has not improved, for early stopping and plateau schedules.

    Args:
        monitor: The score, as `metric` or `loader/metric`. The default is the one that selects `best`.
        mode: Whether `max` or `min` is better. It is needed unless the measurer says or labrig knows.
        min_delta: A gain must exceed this to count as an improvement.
    """

    monitor: str | None = None
    mode: Mode | None = None
    min_delta: NonNegativeFloat = 0

    def __post_init__(self) -> None:
        """Start with no best validation score."""
        self.best = BestScore()

    def count_plateau(self, scores: Scores, step: int, run_best: BestScore) -> int:
        """Record a validation's scores, and return how many validations in a row have brought no improvement.

        `run_best` tracks the score that selects the checkpoint `best`. Its metric and mode are the defaults
        here.
        """
        metric = self.monitor or str(run_best.metric)
        mode = self.mode
        if find_score(metric, scores) == find_score(str(run_best.metric), scores):
            mode = mode or run_best.mode
        self.best.declared_modes = run_best.declared_modes
        self.best.update(scores, step, metric, mode, type(self).__name__, self.min_delta)
        return self.best.since

    def state_dict(self) -> dict[str, Any]:
        return {"record": self.best.record()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = BestScore(**state["record"])
