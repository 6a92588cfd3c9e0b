"""Remembering the values of the latest updates, to show what led up to a failure.

The log has only means over its interval, and none at all if a run fails before the first interval ends.
"""

import copy
import logging
from collections import deque
from typing import NamedTuple

from concern.meters import RunningMeans
from concern.tables import format_metrics
from experiment.distributed.group import Group
from experiment.run.console import FILE_ONLY
from experiment.run.logger import RunLogger
from experiment.run.progress import Progress

log = logging.getLogger("labrig")

TRAIL_UPDATES = 20
DIVERGING = "before_divergence"  # This key marks a single step's row, which a resume removes.

WeightedValue = tuple[str, float, float]  # These are a name, a value and the value's weight in the mean.


class TrailStep(NamedTuple):
    """One of the steps before a failure, with its loss and other values by name."""

    step: int
    epoch: int
    values: dict[str, float]


class Trail:
    """The values of this process's latest updates that were not skipped."""

    def __init__(self) -> None:
        self.updates: deque[tuple[int, int, list[WeightedValue]]] = deque(maxlen=TRAIL_UPDATES)

    def add(self, step: int, epoch: int, values: list[WeightedValue]) -> None:
        self.updates.append((step, epoch, values))

    def steps(self, group: Group) -> list[TrailStep]:
        """Return the remembered steps in order, with their values averaged over the processes.

        Every process of the group must call this.
        """
        means: dict[tuple[int, int], RunningMeans] = {}
        for updates in group.all_gather(list(self.updates)):
            for step, epoch, values in updates:
                step_means = means.setdefault((step, epoch), RunningMeans())
                for name, value, weight in values:
                    step_means.add(name, value, weight)
        return [TrailStep(step, epoch, step_means.take()) for (step, epoch), step_means in means.items()]

    def log(self, logger: RunLogger, group: Group, has_diverged: bool) -> None:
        """Write the remembered steps to output.log. Every process of the group must call this.

        If the run `has_diverged`, each step that no row of metrics.jsonl covers yet gets a row there.
        """
        last_logged_step, _ = logger.last_timing
        for step, epoch, values in self.steps(group):
            if group.is_main:
                log.info(f"before the failure: step {step}  {format_metrics(values)}", extra=FILE_ONLY)
            if has_diverged and step > last_logged_step:
                earlier_logger = copy.copy(logger)
                earlier_logger.progress = Progress(step, epoch)
                earlier_logger.write_row("train", values | {DIVERGING: True})
