"""The training batches, a step's worth at a time."""

from typing import Any

from concern.meters import PhaseTimer
from data.loading.feeds import Batch, Feed
from data.loading.sampler import Position, Share


class StepBatches:
    """Gives the loop the batches of each step, and remembers where the feed was after the last step.

    Args:
        by_epoch: Fetch no batch of an epoch ahead, before the loop has come to that epoch.
    """

    def __init__(
        self, feed: Feed, start: Position, share: Share, accumulate: int, timer: PhaseTimer, by_epoch: bool
    ) -> None:
        self.feed = feed
        self.batches = feed.all_epochs(start, share, by_epoch)
        self.accumulate = accumulate
        self.timer = timer
        # A fetch can fail between two batches of a step, so a snapshot is taken only after the last of them.
        self.snapshot = feed.snapshot()

    def fetch(self) -> list[Batch]:
        """Return the next step's `accumulate` batches. An epoch's last step takes those that are left."""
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
        return self.feed.state_at(self.snapshot)

    def load_state_dict(self, state: Any) -> None:
        self.feed.load_state_dict(state)
        self.snapshot = self.feed.snapshot()
