"""Fetching the training batches, one step at a time."""

from typing import Any

from concern.meters import PhaseTimer
from data.loading.feeds import Batch, Feed
from data.loading.sampler import Position, Share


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
        self.batches = feed.all_epochs(start, share, by_epoch)
        self.accumulate = accumulate
        self.timer = timer
        # A fetch can fail between two batches of a step, so a snapshot is taken only after the last of them.
        self.snapshot = feed.snapshot()

    def fetch(self) -> list[Batch]:
        """Return the next step's `accumulate` batches. The last step of an epoch may get fewer."""
        self.timer.lap("other")
        batches = []
        for batch in self.batches:
            batches.append(batch)
            if len(batches) == self.accumulate or batch.after.epoch > batch.epoch:
                break
        self.snapshot = self.feed.snapshot()
        self.timer.lap("data")
        return batches

    def state_dict(self) -> Any:
        """Return the state of the data source as it was after the last complete `fetch`."""
        return self.feed.state_at(self.snapshot)

    def load_state_dict(self, state: Any) -> None:
        self.feed.load_state_dict(state)
        self.snapshot = self.feed.snapshot()
