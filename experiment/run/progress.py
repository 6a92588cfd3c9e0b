"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any, Self

from data.loading.sampler import Position
from experiment.run.scores import Scores


@dataclass
class Progress:
    """The counters of the training loop.

    Args:
        step: The number of finished steps.
        epoch: The epoch of the step that is running, or that last ran.
        begun_epoch: The last epoch for which the hooks' `before_epoch` was due.
        position: The epoch and the sample at which the next step starts.
        pending: The periodic actions (`log`, `plot`, `validate`, `save`) that are due and not yet done.
        validated_step: The step of the last validation.
        scores: The scores of the last validation.
        ended_by: Why the run finished before its last step, such as early stopping, or None.
        unfinished: If the read after the last step failed, so that it is open whether that step ended its
            epoch, the states in which the step left the generators. Otherwise None.
    """

    step: int = 0
    epoch: int = 0
    begun_epoch: int | None = None
    position: Position = field(default_factory=Position)
    pending: list[str] = field(default_factory=list)
    validated_step: int | None = None
    scores: Scores = field(default_factory=dict)
    ended_by: str | None = None
    unfinished: list[Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint holds under `progress`. The scores go under the checkpoint's `scores`."""
        return {
            "step": self.step,
            "epoch": self.epoch,
            "begun_epoch": self.begun_epoch,
            "next_epoch": self.position.epoch,
            "next_sample": self.position.sample,
            "validated": self.validated_step,
            "owed": list(self.pending),
            "ended_by": self.ended_by,
            **({"unfinished": self.unfinished} if self.unfinished else {}),
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> Self:
        """Return the progress that a run had made when it saved this checkpoint."""
        state = checkpoint["progress"]
        return cls(
            step=state["step"],
            epoch=state["epoch"],
            begun_epoch=state["begun_epoch"],
            position=Position(state["next_epoch"], state["next_sample"]),
            pending=list(state["owed"]),
            validated_step=state["validated"],
            scores=checkpoint["scores"],
            ended_by=state["ended_by"],
            unfinished=state.get("unfinished"),
        )
