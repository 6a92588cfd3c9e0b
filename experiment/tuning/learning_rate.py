"""The range test: the rate rises with each step, until the loss does."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from concern.config.plan import Call
from concern.errors import InputError, RunError
from experiment.config import ExperimentConfig
from experiment.optim.learning_rates import Schedule, nested
from experiment.training.loop import TrainingLoop
from experiment.tuning.probing import probe, take_step
from experiment.workflows.train_setup import Setup

log = logging.getLogger("labrig")

RATES = np.geomspace(1e-7, 100, 226)  # 25 steps for each factor of ten
WINDOW = 15  # the steps that a smoothed loss is the mean of
RUNAWAY = 2  # the test ends when the loss is above its start by this many times its fall, or its size
LEAST_FALL = 5  # in standard errors of a smoothed loss
PLOT_WIDTH, PLOT_HEIGHT = 72, 14


@dataclass
class LossCurve:
    rates: np.ndarray
    losses: np.ndarray  # each taken before the update with its rate

    @property
    def smoothed(self) -> np.ndarray:
        kernel = np.ones(min(WINDOW, len(self.losses)))
        return np.convolve(self.losses, kernel, "same") / np.convolve(
            np.ones(len(self.losses)), kernel, "same"
        )

    @property
    def start(self) -> float:
        """The first rates are too small to change the loss."""
        return float(self.losses[: 2 * WINDOW].mean())

    def suggestion(self) -> float | None:
        """A tenth of the rate with the lowest loss.

        On a long plateau that rate is noise, so the result is no higher than the geometric mean of it and
        the rate by which the loss had made half of its fall.
        """
        smoothed = self.smoothed
        lowest = int(smoothed.argmin())
        fall = self.start - smoothed[lowest]
        if fall <= LEAST_FALL * self.losses[: 2 * WINDOW].std() / math.sqrt(WINDOW):
            return None
        above = np.flatnonzero(smoothed[:lowest] > self.start - fall / 2)
        halfway = above[-1] if len(above) else 0
        rate = min(self.rates[lowest] / 10, math.sqrt(self.rates[halfway] * self.rates[lowest]))
        return float(f"{rate:.2g}")

    def as_text(self, marked: float | None) -> str:
        powers, smoothed = np.log10(self.rates), self.smoothed
        across = np.linspace(powers[0], powers[-1], PLOT_WIDTH)
        low = smoothed.min()
        high = min(smoothed.max(), self.start + max(self.start - low, 1e-12) / 3)
        heights = (np.interp(across, powers, smoothed) - low) / max(high - low, 1e-12) * (PLOT_HEIGHT - 1)
        canvas = np.full((PLOT_HEIGHT, PLOT_WIDTH), " ")
        if marked:
            canvas[:, np.abs(across - math.log10(marked)).argmin()] = ":"
        for column, height in enumerate(heights.round()):
            if height < PLOT_HEIGHT:
                canvas[PLOT_HEIGHT - 1 - int(height), column] = "*"
        labels = {0: f"{high:.4g}", PLOT_HEIGHT // 2: "loss", PLOT_HEIGHT - 1: f"{low:.4g}"}
        lines = [f"{labels.get(row, ''):>10} |{''.join(cells)}".rstrip() for row, cells in enumerate(canvas)]
        scale = ""
        for power in range(math.ceil(powers[0]), math.floor(powers[-1]) + 1):
            scale = scale.ljust(np.abs(across - power).argmin()) + f"1e{power}"
        return "\n".join([*lines, f"{'':>10} +{'-' * PLOT_WIDTH}", f"{'rate':>10}  {scale}"])


class RisingRate:
    """A hook. It sets the groups that take the optimizer's rate, and holds the others at their own."""

    def __init__(self, setup: Setup, loop: TrainingLoop) -> None:
        self.rate = 0.0
        self.described = setup.settings.scheduler.made_for
        self.optimizers = loop.optimizers
        if not any(follows for _, _, follows in self.groups()):
            raise InputError(
                "no parameter takes its rate from `train.scheduler.optimizer`; use `labrig search`"
            )

    def groups(self) -> Iterator[tuple[dict[str, Any], float, bool]]:
        """Each with its rate in the file, and whether that is the optimizer's."""
        for name, optimizer in self.optimizers.by_name.items():
            for group, own in zip(optimizer.param_groups, self.optimizers.configured[name], strict=False):
                if (rate := own.get("lr")) is not None:
                    yield group, rate, optimizer in self.described and rate == optimizer.defaults.get("lr")

    def before_step(self, trainer: Any) -> None:
        for group, own_rate, follows in self.groups():
            group["lr"] = self.rate if follows else own_rate


def range_test(config: ExperimentConfig) -> LossCurve:
    return probe(config, raise_rate)


def raise_rate(setup: Setup, loop: TrainingLoop) -> LossCurve:
    warn_of_own_rates(setup.settings.scheduler.learning_rate)
    loop.hooks.add(hook := RisingRate(setup, loop))
    rates: list[float] = []
    losses: list[float] = []
    for hook.rate in RATES.tolist():
        try:
            take_step(loop)
            means = loop.updater.metrics.take_means()
        except (ValueError, ArithmeticError, RuntimeError, RunError):
            if not has_turned(losses):  # after that, it is what a rate that is too high does to this model
                raise
            break
        if not means and has_turned(losses):  # the update was skipped as not finite
            break
        if means:
            rates.append(hook.rate)
            losses.append(only_loss(means))
            if has_run_away(losses):
                break
    if len(losses) < 2 * WINDOW:
        raise InputError(
            "the loss is not finite or runs away even at the lowest rates, so no rate can mend it"
        )
    return LossCurve(np.array(rates), np.array(losses))


def has_turned(losses: list[float]) -> bool:
    return len(losses) > 3 * WINDOW


def has_run_away(losses: list[float]) -> bool:
    if not has_turned(losses):
        return False
    start = np.mean(losses[: 2 * WINDOW])
    return bool(np.median(losses[-5:]) > start + RUNAWAY * max(start - min(losses), abs(start)))


def only_loss(means: dict[str, float]) -> float:
    names = ["loss"] if "loss" in means else [name for name in means if name.endswith("/loss")]
    if len(names) != 1:
        raise InputError(
            f"`find lr` follows one loss, but a step has {', '.join(names) or 'none'}; use `labrig search`"
        )
    return means[names[0]]


def warn_of_own_rates(schedule: Any) -> None:
    if hasattr(schedule, "get_learning_rate") and not isinstance(innermost := nested(schedule)[-1], Schedule):
        log.warning(f"{type(innermost).__name__} has rates of its own; make the suggested one its highest")


def rate_paths(config: ExperimentConfig) -> list[str]:
    """The optimizer's rate, and any of its schedule's that would win over it."""
    paths = ["train.scheduler.optimizer_args.lr"]
    path, schedule = "train.scheduler.learning_rate", config.settings.train.scheduler.learning_rate
    while isinstance(schedule, Call):
        paths += [f"{path}.{key}" for key in ("lr", "max_lr") if schedule.arguments.get(key) is not None]
        path, schedule = f"{path}.origin_lr", schedule.arguments.get("origin_lr")
    return paths
