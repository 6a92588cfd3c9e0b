"""How long a run is."""

import math

from data.loading.feeds import Feed, IndexedFeed
from experiment.run.progress import Progress
from experiment.training.settings import TrainSettings


def steps_in_epoch(feed: Feed, accumulate: int, first_sample: int = 0) -> int:
    """From that sample to the epoch's end. It is 0 if the feed's length is unknown."""
    return math.ceil((feed.batches_left(first_sample) or 0) / accumulate)


class RunLength:
    """The length in `steps` and in `epochs`, each None if it cannot be known.

    It is worked out from `progress` on, since the batch size may differ from that of the steps so far.
    """

    def __init__(
        self, feed: Feed, settings: TrainSettings, progress: Progress, max_steps: int | None
    ) -> None:
        self.samples_in_epoch = feed.samples
        self.epoch_limit = None if settings.steps else settings.epochs
        self.step_limit = min(filter(None, (settings.steps, max_steps)), default=None)
        self.steps, self.epochs = self.step_limit, self.epoch_limit
        per_epoch = steps_in_epoch(feed, settings.accumulate)
        if not per_epoch:
            return
        if not feed.has_exact_length:  # the estimate must not change on a resume, as schedules follow it
            progress = Progress()
        epoch, sample = progress.position
        step_at_epoch_end = progress.step + steps_in_epoch(feed, settings.accumulate, sample)
        if self.epoch_limit:
            steps = step_at_epoch_end + (self.epoch_limit - epoch - 1) * per_epoch
            self.steps = max(min(steps, self.step_limit or steps), progress.step)
            if steps == progress.step and isinstance(feed, IndexedFeed):
                self.step_limit = steps  # the rest of the last epoch is too short for a larger batch
        elif self.step_limit:
            self.epochs = epoch + 1 + math.ceil((self.step_limit - step_at_epoch_end) / per_epoch)

    def is_over(self, progress: Progress) -> bool:
        return (
            progress.step >= (self.step_limit or math.inf)
            or progress.position.epoch >= (self.epoch_limit or math.inf)
            or progress.ended_by is not None
        )

    def epochs_done(self, progress: Progress) -> float:
        epoch, sample = progress.position
        if not self.samples_in_epoch:
            return epoch
        # Only the position's own count completes an epoch, even if a stream is longer than it says.
        return epoch + min(sample / self.samples_in_epoch, 0.999999)

    def as_dict(self) -> dict[str, int | None]:
        return {"steps": self.steps, "epochs": self.epochs}

    def is_longer_than(self, other: dict[str, int | None]) -> bool:
        unit = "steps" if other["steps"] and self.steps else "epochs"
        return (self.as_dict()[unit] or 0) > (other[unit] or 0)
