"""The feed (source of batches) for a sampler that holds the model, and so must see its current weights."""

import zlib
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from concern.seeding import generator_states, seed_globals, set_generator_states
from data.loading.feeds import Batch, with_known_end
from data.loading.sampled import DRAWN_AT_ONCE, EpochDraw, SampledFeed, SampledOrder
from data.loading.sampler import BatchRequest, Position, Share


class StepwiseOrder(SampledOrder):
    """The order of a sampler that is asked for each batch's indices only after the step before it.

    Attributes:
        upcoming: The request for the next batch, once `draw_upcoming` has run, or None at the epoch's end.
    """

    upcoming: BatchRequest | None = None

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        """Yield the requests for an epoch's batches from `position` on. None is marked as the last.

        The caller must call `draw_upcoming` after each request. `share` says which rank's part to load.
        """
        epoch, sample = position
        current_state = self.sampler_state()
        earlier = self.start_epoch(epoch)
        self.latest_draw = EpochDraw(epoch, earlier.state_before if earlier else current_state, 0)
        self.remaining = islice(self.batches(self.draw_one_by_one(epoch), sample), self.max_batches)
        digest = self.draw_upcoming(position, share)
        if earlier:
            self.load_sampler_state(current_state)
        self.check_order(digest, earlier)
        if not (self.upcoming or sample):
            raise self.empty_epoch_error(epoch)
        while self.upcoming:
            yield self.upcoming

    def draw_upcoming(self, position: Position, share: Share) -> int:
        """Draw the indices of the batch at `position`. Return their checksum, which a resume compares."""
        assert self.latest_draw
        indices = next(self.remaining, None)
        self.upcoming = BatchRequest(position, indices, False, share) if indices else None
        self.latest_draw = self.latest_draw._replace(digest=zlib.crc32(repr(indices).encode()))
        return self.latest_draw.digest

    def draw_one_by_one(self, epoch: int) -> Iterator[Any]:
        """Yield the sampler's items as they are asked for, with the random numbers that `draw` gives it."""
        items = chain.from_iterable([self.sampler])  # This calls `iter` only once the generators are seeded.
        states = None
        for number in count():
            if states is None or (self.length is None and number % DRAWN_AT_ONCE == 0):
                seed_globals(*self.seeds, "sampler", epoch, number // DRAWN_AT_ONCE)
            else:
                set_generator_states(states)
            chunk = self.next_items(items, 1, epoch)
            if not chunk:
                return
            states = generator_states()
            yield chunk[0]


class StepwiseFeed(SampledFeed):
    """Supplies training batches in a StepwiseOrder, without workers."""

    order: StepwiseOrder
    holds_model = True

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[Batch]:
        """Load and yield the batch for each request, leaving open whether it ends the epoch."""
        for batch in super().fetch(requests):
            request = self.order.upcoming
            yield batch._replace(may_end_epoch=True)
            if self.order.upcoming is request:
                self.read_ahead(batch)

    def read_ahead(self, batch: Batch) -> Batch:
        """Draw the next batch's indices, and return `batch` with the true position of what follows it."""
        assert self.order.upcoming
        with self.loading():
            self.order.draw_upcoming(batch.after, self.order.upcoming.share)
        return with_known_end(batch, is_last=self.order.upcoming is None)
