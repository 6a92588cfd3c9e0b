"""A run's validation, plots and final evaluation. All of them use the averaged weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from concern.imaging.pictures import PictureFolder
from concern.state_dicts import InvalidCheckpoint
from experiment.checkpoints.file import Snapshots, read_checkpoint
from experiment.checkpoints.frozen import differing, left_out_weights
from experiment.checkpoints.loading import load_model, model_part
from experiment.checkpoints.values import storable
from experiment.distributed.parallelism import Parallelism
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.outputs import Outputs
from experiment.model.buffers import ChangedBuffers
from experiment.optim.averaging import WeightAverage
from experiment.run.directions import Mode
from experiment.run.folder import WORST
from experiment.run.scores import Scores, find_score

log = logging.getLogger("labrig")


@dataclass(frozen=True, kw_only=True)
class Validator:
    model: nn.Module
    buffers: ChangedBuffers
    average: WeightAverage
    parallelism: Parallelism
    build_model: Callable[[], nn.Module]  # a fresh one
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

    @property
    def declared_modes(self) -> dict[str, Mode]:
        return self.validation.modes if self.validation else {}

    def plot(self, step: int) -> dict[str, PictureFolder]:
        def draw() -> dict[str, PictureFolder]:
            if not self.parallelism.group.is_main:
                return {}
            return {"plot": self.draw_plot(self.model, self.folder / "visualize" / f"step_{step}")}

        with self.averaged_model():
            return self.parallelism.run_alone(draw)

    def evaluate_best(self, best: Path, check_stop: Callable[[], None]) -> tuple[Scores, str]:
        """Score the `evaluation` loaders. Returns the scores, and whether they are of `best` or `final`."""
        assert self.evaluation
        checkpoint = self.parallelism.group.run_on_main(lambda: read_if_sound(best))
        name = "final" if checkpoint is None else "best"
        outputs = self.outputs(self.evaluation, name)
        with self.averaged_model():
            if checkpoint is None:
                return self.evaluation.evaluate(self.model, outputs, check_stop), name
            final = {
                "model": storable(self.model.state_dict(), "the model"),
                "buffers": self.buffers.state_dict(),
            }
            final = Snapshots().take(final)
            self.switch_to(checkpoint, best)
            try:
                return self.evaluation.evaluate(self.model, outputs, check_stop), name
            finally:
                self.switch_to(final, best)

    def switch_to(self, checkpoint: dict[str, Any], path: Path) -> None:
        self.buffers.reset()
        if differing(self.model, checkpoint.get("left_out", {})):  # frozen at that step, and trained since
            weights = checkpoint["model"] | left_out_weights(self.build_model(), checkpoint, path)
            checkpoint = checkpoint | {"model": weights, "left_out": {}}
        load_model(self.model, checkpoint, path)

    @contextmanager
    def averaged_model(self) -> Iterator[None]:
        with self.average.applied():
            self.parallelism.sync_buffers()
            yield

    def outputs(self, evaluator: Evaluator, name: str) -> Outputs:
        pictures = self.folder / "visualize" / name if evaluator.settings.visualize else None
        return Outputs(pictures, evaluator.settings.max_pictures, worst=self.folder / WORST / name)


def read_if_sound(best: Path) -> dict[str, Any] | None:
    try:
        return model_part(read_checkpoint(best)) if best.exists() else None
    except InvalidCheckpoint as damage:
        log.warning(f"{damage}; scoring the final weights instead")
        return None
