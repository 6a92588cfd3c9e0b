"""Following one validation score over a run."""

import logging
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from concern.errors import InputError, suggest

if TYPE_CHECKING:
    from experiment.trainer import Trainer

log = logging.getLogger("labrig")

Mode = Literal["max", "min"]
Scores = dict[str, dict[str, float]]

LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|entropy|distance|divergence|(^|[_/])(err|r?mse|mae|nll|ppl|kl|fid|[wc]er|bpc)($|_)",
    re.IGNORECASE,
)


def natural_mode(name: str) -> Mode:
    return "min" if LOWER_IS_BETTER.search(name) else "max"


def full_name(metric: str, scores: Scores) -> str:
    """`loader/metric`; a metric alone is the first loader's."""
    names = {f"{loader}/{name}" for loader, metrics in scores.items() for name in metrics}
    for name in (metric, f"{next(iter(scores))}/{metric}"):
        if name in names:
            return name
    choices = [*sorted(names), *next(iter(scores.values()))]
    raise InputError(f"`monitor`: validation gives no `{metric}`; {suggest(metric, choices)}")


@dataclass
class Record:
    """The best value of a metric so far."""

    metric: str | None = None
    mode: Mode | None = None
    value: float | None = None
    step: int | None = None
    since: int = 0  # validations without improvement

    def update(self, scores: Scores, step: int, metric: str, mode: Mode | None, margin: float = 0) -> bool:
        """Whether these scores set a new record."""
        name = full_name(metric, scores)
        own_name, value = next(
            (key, value)
            for loader, ones in scores.items()
            for key, value in ones.items()
            if f"{loader}/{key}" == name
        )
        mode = mode or natural_mode(own_name)
        if (name, mode) != (self.metric, self.mode):  # the first validation, or the file has changed
            if self.metric:
                log.info(f"now following the {mode} of {name}; the record of {self.metric} starts afresh")
            self.metric, self.mode, self.value, self.step, self.since = name, mode, None, None, 0
        sign = 1 if mode == "max" else -1
        if math.isfinite(value) and (self.value is None or sign * (value - self.value) > margin):
            self.value, self.step, self.since = value, step, 0
            return True
        self.since += 1
        return False


@dataclass(kw_only=True)
class Watcher:
    """Counts validations without improvement.

    Args:
        monitor: `metric` or `loader/metric`; by default the one that `best` follows.
        mode: Whether `max` or `min` is better; by default judged from the metric's name.
        min_delta: A smaller gain is no improvement.
    """

    monitor: str | None = None
    mode: Mode | None = None
    min_delta: NonNegativeFloat = 0

    def __post_init__(self) -> None:
        self.record = Record()

    def watch(self, trainer: "Trainer", scores: Scores) -> int:
        best = trainer.settings.model_saver.record
        mode = self.mode or (None if self.monitor else best.mode)
        self.record.update(scores, trainer.step, self.monitor or str(best.metric), mode, self.min_delta)
        return self.record.since

    def state_dict(self) -> dict[str, Any]:
        return {"record": vars(self.record)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = Record(**state["record"])


@dataclass(kw_only=True)
class EarlyStopping(Watcher):
    """End the run when a score stops improving.

    Args:
        patience: Validations in a row without improvement.
    """

    patience: PositiveInt

    def after_validation(self, trainer: "Trainer", scores: Scores) -> None:
        if self.watch(trainer, scores) >= self.patience:
            trainer.stop(f"{self.record.metric} has not improved since step {self.record.step or 0}")
