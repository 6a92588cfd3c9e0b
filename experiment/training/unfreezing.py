"""`train.unfreeze`: parts of the model that start to train at a step or an epoch."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from concern.errors import InputError
from concern.interval import Interval
from experiment.model.modes import FrozenPart
from experiment.run.progress import Progress
from experiment.training.length import RunLength
from experiment.training.timetable import require_length

log = logging.getLogger("labrig")


class Unfreezing:
    """A hook. `held` are the modules that are in eval mode only because they are frozen."""

    def __init__(
        self,
        moments: dict[str, Interval],
        model: nn.Module,
        held: list[nn.Module],
        progress: Progress,
        length: RunLength,
    ) -> None:
        self.moments, self.progress, self.length = moments, progress, length
        self.parts: dict[str, FrozenPart] = {}
        self.waiting = list(moments)
        problems = []
        for pattern, moment in moments.items():
            try:
                self.parts[pattern] = FrozenPart(model, pattern, held)
                require_length(moment, length)
            except InputError as error:
                problems.append(str(error))
        if not any(parameter.requires_grad for parameter in model.parameters()):
            problems.append("all of the model is frozen at the start; take a part out of `frozen`")
        if problems:
            raise InputError("\n  ".join(problems))
        for pattern, moment in moments.items():
            if moment.amount >= ((length.steps if moment.unit == "step" else length.epochs) or math.inf):
                log.warning(f"`unfreeze`: the run ends before `{pattern}` is unfrozen, after {moment}")

    @contextmanager
    def as_if_done(self) -> Iterator[None]:
        """Optimizers that are built inside have the parameters from the start, and so keep their groups."""
        parameters = [one for part in self.parts.values() for one in part.parameters]
        for parameter in parameters:
            parameter.requires_grad_(True)
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.requires_grad_(False)

    def before_step(self, trainer: Any) -> None:
        for pattern in [one for one in self.waiting if self.has_come(self.moments[one])]:
            self.waiting.remove(pattern)
            self.parts[pattern].unfreeze()
            log.info(f"`{pattern}` is unfrozen after step {self.progress.step}")

    def has_come(self, moment: Interval) -> bool:
        done = self.progress.step if moment.unit == "step" else self.length.epochs_done(self.progress)
        return done + 1e-9 >= moment.amount

    def state_dict(self) -> dict[str, list[str]]:
        """The checkpoint's `modes` hold the effect, and that of any hook that froze a part again."""
        return {"done": [pattern for pattern in self.moments if pattern not in self.waiting]}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self.waiting = [pattern for pattern in self.moments if pattern not in state["done"]]
