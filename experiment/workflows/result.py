"""The result that training or evaluating returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from experiment.run.metrics import read_rows
from experiment.run.scores import Scores
from structure.joined import users_module


@dataclass(kw_only=True)
class Result:
    """The outcome of training or evaluating.

    Args:
        status: `finished`, or `stopped` if the run can be resumed.
        stopped_by: Why the run stopped or ended early: a signal's name, `the time limit`, or another reason.
        step: The number of steps that the weights have been trained for, if known.
        scores: The last validation's metrics, or the evaluation's, by loader.
        evaluation: After training, the scores of the `evaluation` loaders.
        breakdowns: After evaluating, any more detailed table that the measurer gives, by loader.
        model: The model, with the weights of `checkpoint`, in eval mode. It takes whole batches.
        folder: The run folder, if there is one.
        checkpoint: The checkpoint that was last written, or was scored.
        pictures: The folder of the latest pictures.
    """

    status: str = "finished"
    stopped_by: str | None = None
    step: int | None
    scores: Scores
    evaluation: Scores = field(default_factory=dict)
    breakdowns: dict[str, Scores] = field(default_factory=dict)
    model: nn.Module = field(repr=False)
    folder: Path | None
    checkpoint: Path | None
    pictures: Path | None = None

    @property
    def module(self) -> nn.Module:
        """The user's own module, without any wrapper in `model` that the builder added for the loss."""
        return users_module(self.model)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of the run's metrics.jsonl."""
        return read_rows(self.folder) if self.folder else []
