"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any, Self

from data.loading.sampler import Position
from experiment.run.scores import Scores


@dataclass
class Progress:
    step: int = 0  # finished steps
    epoch: int = 0  # of the step that is running, or last ran
    begun_epoch: int | None = None  # the last for which the hooks' `before_epoch` was due
    position: Position = field(default_factory=Position)  # where the data goes on
    pending: list[str] = field(default_factory=list)  # the tasks that are due and not yet done
    validated_step: int | None = None
    scores: Scores = field(default_factory=dict)  # of that validation
    ended_by: str | None = None  # why the run ended before its length

    def state_dict(self) -> dict[str, Any]:
        """As a checkpoint holds it under `progress`. The scores have a key of their own there."""
        return {
            "step": self.step,
            "epoch": self.epoch,
            "begun_epoch": self.begun_epoch,
            "next_epoch": self.position.epoch,
            "next_sample": self.position.sample,
            "validated": self.validated_step,
            "owed": list(self.pending),  # the stored name of `pending`
            "ended_by": self.ended_by,
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> Self:
        state = checkpoint["progress"]
        return cls(
            step=state["step"],
            epoch=state["epoch"],
            begun_epoch=state.get("begun_epoch", state["epoch"]),
            position=Position(state["next_epoch"], state["next_sample"]),
            pending=list(state["owed"]),
            validated_step=state["validated"],
            scores=checkpoint["scores"],
            ended_by=state["ended_by"],
        )
