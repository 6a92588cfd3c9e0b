"""How far a run has come, and how far it goes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from concern.interval import Interval, Timetable
from data.feeds import Batch, Feed
from data.sampler import Position, Share


@dataclass
class Progress:
    step: int = 0  # finished steps
    epoch: int = 0  # of the step that is running, or last ran
    next_epoch: int = 0  # with `next_sample`, where the data goes on
    next_sample: int = 0
    validated: int | None = None  # the step of the last validation
    owed: list[str] = field(default_factory=list)  # what is due after the last step and not yet done
    ended_by: str | None = None  # why the run ended before its length

    @property
    def position(self) -> Position:
        return Position(self.next_epoch, self.next_sample)


class Course:
    """A feed cut into steps, with the run's length in steps and in epochs, where each can be known."""

    def __init__(
        self, feed: Feed, accumulate: int, epochs: int, steps: int | None, most_steps: int | None
    ) -> None:
        self.feed = feed
        self.accumulate = accumulate
        self.epoch_limit = None if steps else epochs
        self.step_limit = min(filter(None, (steps, most_steps)), default=None)
        self.steps: int | None = None
        self.epochs: int | None = None

    def measure(self, progress: Progress) -> None:
        """Work out the length from here on: the batch size may differ from that of the steps so far."""
        self.steps, self.epochs = self.step_limit, self.epoch_limit
        if not (per_epoch := self.steps_left(0)):
            return
        at_epoch_end = progress.step + self.steps_left(progress.next_sample)
        if self.epoch_limit:
            steps = at_epoch_end + (self.epoch_limit - progress.next_epoch - 1) * per_epoch
            self.steps = max(min(steps, self.step_limit or steps), progress.step)
        elif self.step_limit:
            self.epochs = progress.next_epoch + 1 + math.ceil((self.step_limit - at_epoch_end) / per_epoch)

    @property
    def length(self) -> dict[str, int | None]:
        return {"steps": self.steps, "epochs": self.epochs}

    def steps_left(self, sample: int) -> int:
        return math.ceil((self.feed.batches_left(sample) or 0) / self.accumulate)

    def is_over(self, progress: Progress) -> bool:
        return (
            progress.step >= (self.step_limit or math.inf)
            or progress.next_epoch >= (self.epoch_limit or math.inf)
            or progress.ended_by is not None
        )

    def epochs_done(self, progress: Progress) -> float:
        samples = self.feed.samples
        return progress.next_epoch + (min(progress.next_sample / samples, 0.999999) if samples else 0)

    def timetable(self, interval: Interval | None) -> Timetable:
        return Timetable(interval, self.steps, knows_epoch_length=self.feed.samples is not None)

    def batches_by_step(self, start: Position, share: Share) -> Iterator[list[Batch]]:
        """An epoch's last step takes the batches that are left."""
        group = []
        for batch in self.feed.all_epochs(start, share):
            group.append(batch)
            if len(group) == self.accumulate or batch.after.epoch > batch.epoch:
                yield group
                group = []
