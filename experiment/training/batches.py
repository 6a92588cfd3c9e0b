"""The training batches, a step's worth at a time."""

from typing import Any

from concern.meters import PhaseTimer
from data.loading.feeds import Batch, Feed, IndexedFeed
from data.loading.sampler import Position, Share


class StepBatches:
    """With `by_epoch`, no batch of an epoch is fetched ahead, before the loop has come to that epoch."""

    def __init__(
        self, feed: Feed, start: Position, share: Share, accumulate: int, timer: PhaseTimer, by_epoch: bool
    ) -> None:
        self.feed = feed
        read = feed.epoch_by_epoch if by_epoch and isinstance(feed, IndexedFeed) else feed.all_epochs
        self.batches = read(start, share)
        self.accumulate = accumulate
        self.timer = timer
        # A fetch can fail between two batches of a step, so the feed's place is kept only after the last.
        self.bookmark = feed.bookmark()

    def fetch(self) -> list[Batch]:
        """`accumulate` batches. An epoch's last step takes those that are left."""
        self.timer.lap("other")
        batches = []
        for batch in self.batches:
            batches.append(batch)
            if len(batches) == self.accumulate or batch.after.epoch > batch.epoch:
                break
        self.bookmark = self.feed.bookmark()
        self.timer.lap("data")
        return batches

    def state_dict(self) -> Any:
        return self.feed.state_at(self.bookmark)

    def load_state_dict(self, state: Any) -> None:
        self.feed.load_state_dict(state)
        self.bookmark = self.feed.bookmark()
