"""Fetching the training batches, one step at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from concern.meters import PhaseTimer
from concern.seeding import preserving_generators
from data.loading.feeds import Batch, Feed
from data.loading.sampler import Position, Share
from experiment.training.stopping import Stopped


class StepBatches:
    """Fetches the batches of each training step, and remembers the data's state for checkpoints.

    Args:
        feed: The source of the batches.
        start: The epoch and the sample at which to start.
        share: This process's rank and the number of processes, which select its part of each batch.
        accumulate: The number of batches in a step.
        by_epoch: Do not prefetch from an epoch until the loop reaches it, since hooks may change the dataset
            between epochs.
    """

    def __init__(
        self, feed: Feed, start: Position, share: Share, accumulate: int, timer: PhaseTimer, by_epoch: bool
    ) -> None:
        """Prepare to fetch `accumulate` batches for each training step from `feed`, beginning at `start`.

        `share` selects this rank's part of each batch. With `by_epoch`, nothing is prefetched across the end
        of an epoch.
        """
        self.feed = feed
        self.share, self.by_epoch = share, by_epoch
        self.batches = feed.all_epochs(start, share, by_epoch)
        self.accumulate = accumulate
        self.timer = timer
        # The hooks' `after_epoch` draws its random numbers from where the step left the generators.
        self.around_reading_ahead = preserving_generators if by_epoch else nullcontext
        self.undecided: Batch | None = None  # the step's last batch, if it `may_end_epoch`
        self.failure: BaseException | None = None  # the error of `read_ahead`, for `check` to raise
        # A fetch can fail between two batches of a step, so a snapshot is taken only after the last of them.
        self.snapshot = feed.snapshot()

    def fetch(self) -> list[Batch]:
        """Return the next step's `accumulate` batches. The last step of an epoch may get fewer."""
        self.timer.lap("other")
        batches: list[Batch] = []
        for batch in self.batches:
            is_full = len(batches) + 1 == self.accumulate
            batches.append(self.feed.read_ahead(batch) if batch.may_end_epoch and not is_full else batch)
            if is_full or batches[-1].after.epoch > batch.epoch:
                break
        if batches[-1].may_end_epoch:
            self.undecided = batches[-1]
        else:
            self.snapshot = self.feed.snapshot()
        self.timer.lap("data")
        return batches

    def read_ahead(self, batch: Batch) -> Position:
        """After a step whose last `batch` is `undecided`, read the next one, and return where that starts."""
        self.undecided = None
        return self.try_reading(lambda: self.feed.read_ahead(batch).after) or batch.after

    def read_ahead_on_resume(self, start: Position) -> Position:
        """Make up for a `read_ahead` that failed before the checkpoint. Return where the next batch is."""
        start = self.try_reading(lambda: self.feed.read_ahead_on_resume(start, self.share)) or start
        self.batches = self.feed.all_epochs(start, self.share, self.by_epoch)
        return start

    def try_reading(self, read: Callable[[], Position]) -> Position | None:
        """Return what `read` returns, or None if it fails or is interrupted.

        The step can then be saved all the same, since only `check` raises the error.
        """
        position = None
        self.timer.lap("other")
        try:
            with self.around_reading_ahead():
                position = read()
        except (Exception, Stopped) as error:
            self.failure = error
        self.snapshot = self.feed.snapshot()
        self.timer.lap("data")
        return position

    def check(self) -> None:
        """Raise the error with which reading ahead failed, if it did."""
        if self.failure:
            raise self.failure

    def state_dict(self) -> Any:
        """Return the state of the data source as it was after the last complete `fetch`."""
        return self.feed.state_at(self.snapshot)

    def load_state_dict(self, state: Any) -> None:
        self.feed.load_state_dict(state)
        self.snapshot = self.feed.snapshot()
