"""A run's validation, plots and final evaluation. All of them use the averaged weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.imaging.pictures import PictureFolder
from concern.state_dicts import InvalidCheckpoint
from experiment.checkpoints.file import read_checkpoint, with_arrays
from experiment.distributed.parallelism import Parallelism
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.outputs import Outputs
from experiment.model.weights import load_exactly
from experiment.optim.averaging import WeightAverage
from experiment.run.folder import WORST
from experiment.run.scores import Scores, find_score

log = logging.getLogger("labrig")


@dataclass(frozen=True, kw_only=True)
class Validator:
    model: nn.Module
    average: WeightAverage
    parallelism: Parallelism
    folder: Path  # of the run
    validation: Evaluator | None
    evaluation: Evaluator | None
    draw_plot: Callable[[nn.Module, Path], PictureFolder]
    monitor: str | None  # the score that `best` follows, if the file names one
    other_monitors: list[str]  # those that early stopping and the schedule follow

    def validate(
        self, step: int, check_stop: Callable[[], None]
    ) -> tuple[Scores, str, dict[str, PictureFolder]]:
        """Returns the scores, the name of the one that `best` follows, and each loader's pictures."""
        assert self.validation
        outputs = self.outputs(self.validation, f"step_{step}")
        with self.averaged_model():
            scores = self.validation.evaluate(self.model, outputs, check_stop)
        monitor = self.monitor or self.validation.main_metric(scores)
        for name in (monitor, *self.other_monitors):
            find_score(name, scores)  # a wrong name must fail here, while the run can still be saved
        return scores, monitor, outputs.picture_folders

    def plot(self, step: int) -> dict[str, PictureFolder]:
        with self.averaged_model():
            if not self.parallelism.group.is_main:
                return {}
            return {"plot": self.draw_plot(self.model, self.folder / "visualize" / f"step_{step}")}

    def evaluate_best(self, best: Path, check_stop: Callable[[], None]) -> tuple[Scores, str]:
        """Score the `evaluation` loaders. Returns the scores, and whether they are of `best` or `final`."""
        assert self.evaluation
        weights = self.parallelism.group.run_on_main(lambda: weights_if_sound(best))
        name = "final" if weights is None else "best"
        with self.averaged_model():
            final = {
                key: one.clone() if torch.is_tensor(one) else one
                for key, one in self.model.state_dict().items()
            }
            if weights is not None:
                load_exactly(self.model, with_arrays(weights), best)
            try:
                return self.evaluation.evaluate(
                    self.model, self.outputs(self.evaluation, name), check_stop
                ), name
            finally:
                self.model.load_state_dict(final)

    @contextmanager
    def averaged_model(self) -> Iterator[None]:
        with self.average.applied(), self.parallelism.whole_model(self.model):
            yield

    def outputs(self, evaluator: Evaluator, name: str) -> Outputs:
        pictures = self.folder / "visualize" / name if evaluator.settings.visualize else None
        return Outputs(pictures, evaluator.settings.max_pictures, worst=self.folder / WORST / name)


def weights_if_sound(best: Path) -> dict[str, Any] | None:
    try:
        return read_checkpoint(best)["model"] if best.exists() else None
    except InvalidCheckpoint as damage:
        log.warning(f"{damage}; scoring the final weights instead")
        return None
