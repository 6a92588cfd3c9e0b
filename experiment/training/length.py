"""How long a run is."""

import math

from data.loading.feeds import EpochLength, Feed
from experiment.run.progress import Progress
from experiment.training.settings import TrainSettings


def steps_in_epoch(feed: Feed, accumulate: int, first_sample: int = 0) -> int:
    """Return the number of steps from `first_sample` to the end of the epoch, or 0 if that is unknown.

    `feed` supplies the batches, and each step takes `accumulate` of them.
    """
    return math.ceil((feed.batches_left(first_sample) or 0) / accumulate)


class RunLength:
    """The length of a run in `steps` and in `epochs`, each of which is None if it cannot be known.

    The experiment file gives one of the two. The other is computed from the current position in `progress`,
    not from the start, since a resumed run may have a new batch size. The run ends when it reaches
    `step_limit` or `epoch_limit`.

    Args:
        feed: The source of the training batches.
        max_steps: A further limit on the steps, for a debug run.
    """

    def __init__(
        self, feed: Feed, settings: TrainSettings, progress: Progress, max_steps: int | None
    ) -> None:
        """Compute the run's length in both steps and epochs, from whichever of them `settings` gives.

        `feed` supplies the training batches, and `max_steps` is a further limit for a debug run.
        """
        self.samples_in_epoch = feed.samples
        self.epoch_limit = None if settings.steps else settings.epochs
        self.step_limit = min(filter(None, (settings.steps, max_steps)), default=None)
        self.steps, self.epochs = self.step_limit, self.epoch_limit
        per_epoch = steps_in_epoch(feed, settings.accumulate)
        if not per_epoch:
            return
        if feed.epoch_length is EpochLength.ESTIMATED:
            progress = Progress()  # The estimate must not change on a resume, since schedules follow it.
        epoch, sample = progress.position
        step_at_epoch_end = progress.step + steps_in_epoch(feed, settings.accumulate, sample)
        if self.epoch_limit:
            steps = step_at_epoch_end + (self.epoch_limit - epoch - 1) * per_epoch
            self.steps = max(min(steps, self.step_limit or steps), progress.step)
            if steps == progress.step and feed.epoch_length is EpochLength.COUNTED:
                self.step_limit = steps  # The rest of the last epoch is too short for a larger batch.
        elif self.step_limit:
            self.epochs = epoch + 1 + math.ceil((self.step_limit - step_at_epoch_end) / per_epoch)

    def is_over(self, progress: Progress) -> bool:
        """Return whether the run has reached its length, or was ended early by `Trainer.stop`."""
        return (
            progress.step >= (self.step_limit or math.inf)
            or progress.position.epoch >= (self.epoch_limit or math.inf)
            or progress.ended_by is not None
        )

    def epochs_done(self, progress: Progress) -> float:
        """Return the number of epochs so far, with the fraction of the current one if that is known."""
        epoch, sample = progress.position
        if not self.samples_in_epoch:
            return epoch
        # The fraction stays below 1, since an iterable dataset may yield more samples than its stated length.
        return epoch + min(sample / self.samples_in_epoch, 0.999999)

    def as_dict(self) -> dict[str, int | None]:
        return {"steps": self.steps, "epochs": self.epochs}

    def is_longer_than(self, earlier: dict[str, int | None]) -> bool:
        """Return whether the run is now longer than `earlier`, which is a checkpoint's copy of `as_dict`."""
        unit = "steps" if earlier["steps"] and self.steps else "epochs"
        return (self.as_dict()[unit] or 0) > (earlier[unit] or 0)
