"""`train.unfreeze`: parts of the model that start to train at a step or an epoch."""

import logging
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
    """A hook that unfreezes each part of the model when its step or epoch has come.

    Args:
        moments: The value of `train.unfreeze`, which maps each name pattern to a number of steps or epochs.
        frozen_modules: The modules that are in eval mode only because they are frozen.
    """

    def __init__(
        self,
        moments: dict[str, Interval],
        model: nn.Module,
        frozen_modules: list[nn.Module],
        progress: Progress,
        length: RunLength,
    ) -> None:
        """Find the frozen parts that `train.unfreeze` names, and report all its mistakes in one InputError.

        `moments` maps each name pattern to the number of steps or epochs after which that part starts to
        train.
        """
        self.moments = moments
        self.progress = progress
        self.length = length
        self.parts: dict[str, FrozenPart] = {}
        self.waiting = list(moments)
        problems = []
        for pattern, moment in moments.items():
            try:
                self.parts[pattern] = FrozenPart(model, pattern, frozen_modules)
                require_length(moment, length)
            except InputError as error:
                problems.append(str(error))
        if not any(parameter.requires_grad for parameter in model.parameters()):
            problems.append("all of the model is frozen at the start; take a part out of `frozen`")
        if problems:
            raise InputError("\n  ".join(problems))
        for pattern, moment in moments.items():
            run_length = length.steps if moment.unit == "step" else length.epochs
            if run_length and moment.amount >= run_length:
                log.warning(f"`unfreeze`: the run ends before `{pattern}` is unfrozen, after {moment}")

    @contextmanager
    def as_if_done(self) -> Iterator[None]:
        """Temporarily unfreeze all the parameters that `train.unfreeze` names.

        The optimizers are built inside this block, so that they have those parameters from the start, in the
        proper parameter groups.
        """
        parameters = [parameter for part in self.parts.values() for parameter in part.parameters]
        for parameter in parameters:
            parameter.requires_grad_(True)
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.requires_grad_(False)

    def before_step(self, trainer: Any) -> None:
        """Unfreeze each part of the model that is still frozen and whose step or epoch has been reached."""
        due = [pattern for pattern in self.waiting if self.is_reached(self.moments[pattern])]
        for pattern in due:
            self.waiting.remove(pattern)
            self.parts[pattern].unfreeze()
            log.info(f"`{pattern}` is unfrozen after step {self.progress.step}")

    def is_reached(self, moment: Interval) -> bool:
        """Return whether the run has done at least this many steps or epochs."""
        done = self.progress.step if moment.unit == "step" else self.length.epochs_done(self.progress)
        return done + 1e-9 >= moment.amount

    def state_dict(self) -> dict[str, list[str]]:
        """Return the patterns that have been unfrozen already.

        The resulting `requires_grad` flags are saved separately, under the checkpoint's `modes`.
        """
        return {"done": [pattern for pattern in self.moments if pattern not in self.waiting]}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self.waiting = [pattern for pattern in self.moments if pattern not in state["done"]]
