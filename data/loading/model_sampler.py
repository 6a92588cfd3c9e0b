"""The feed (source of batches) for a sampler, which must see the current weights if it holds the model."""

import logging
import zlib
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from concern.seeding import CPU, generator_states, seed_globals, set_generator_states
from data.loading.feeds import Batch, with_known_end
from data.loading.model_use import device_to_seed, path_to_model
from data.loading.sampled import DRAWN_AT_ONCE, EpochDraw, SampledFeed, SampledOrder
from data.loading.sampler import BatchRequest, Position, Share

log = logging.getLogger("labrig")


class StepwiseOrder(SampledOrder):
    """The order of a sampler that can be asked for each batch's indices only after the step before it.

    Attributes:
        is_stepwise: Whether the sampler is asked batch by batch. Otherwise each epoch is drawn as a
            SampledOrder draws it.
        is_reopened: Whether `read_ahead_on_resume` has already drawn the next batch.
        upcoming: The request for the next batch, once `draw_upcoming` has run, or None at the epoch's end.
    """

    is_stepwise = False
    is_reopened = False
    upcoming: BatchRequest | None = None

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        """Return the requests for an epoch's batches from `position` on, for the rank that `share` names."""
        return self.stepwise(position, share) if self.is_stepwise else super().epoch(position, share)

    def stepwise(self, position: Position, share: Share) -> Iterator[BatchRequest]:
        """Yield the requests for an epoch's batches from `position` on, without marking the last one.

        The caller must call `draw_upcoming` after each request. `share` says which rank's part to load.
        """
        if not self.is_reopened:
            self.check_order(*self.open(position, share))
        self.is_reopened = False
        if not (self.upcoming or position.sample):
            raise self.empty_epoch_error(position.epoch)
        while self.upcoming:
            yield self.upcoming

    def open(self, position: Position, share: Share) -> tuple[int, EpochDraw | None]:
        """Start the sampler's epoch, and draw the indices of the batch at `position`.

        Return their checksum, and the record of how the epoch was drawn before a resume, or None without one.
        """
        epoch, sample = position
        current_state = self.sampler_state()
        earlier = self.start_epoch(epoch)
        self.latest_draw = EpochDraw(epoch, earlier.state_before if earlier else current_state, 0)
        self.remaining = islice(self.batches(self.draw_one_by_one(epoch), sample), self.max_batches)
        digest = self.draw_upcoming(position, share)
        if earlier:
            self.load_sampler_state(current_state)
        return digest, earlier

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
        states, device = None, device_to_seed(self.sampler)
        for number in count():
            if device != CPU:  # The steps between two items reseed the device.
                seed_globals(*self.seeds, "sampler item", epoch, number, device=device)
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
    """The feed of a sampler's training batches, which uses no workers if the sampler holds the model."""

    order: StepwiseOrder
    has_replayed = False

    def look_for_model(self) -> None:
        """If the sampler holds the trained model, close the workers and ask it for one batch at a time.

        A hook may give the model to the sampler after this feed was built.
        """
        if not self.holds_model and (path := path_to_model(self.order.sampler)):
            if self.workers:
                log.info(f"{path} is the model that is trained, so the batches are loaded without workers")
            self.close()
            self.workers = None
            self.holds_model = self.order.is_stepwise = True

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        """Yield training batches from `start` on, without end. `share` selects this rank's part of each."""
        self.look_for_model()
        yield from super().all_epochs(start, share, by_epoch)

    def replay_before(self, epoch: int) -> None:
        """Run the sampler through the run's epochs before `epoch`, unless that has been done."""
        if not self.has_replayed:
            super().replay_before(epoch)

    def read_ahead_on_resume(self, start: Position, share: Share) -> Position:
        """Draw the batch at `start`, and return the beginning of the next epoch if there is none."""
        self.look_for_model()
        if not (self.holds_model and start.sample):
            return start
        with self.loading():
            self.replay_before(start.epoch)
            self.has_replayed = True
            self.set_epoch(start.epoch)
            digest, _ = self.order.open(start, share)
        self.order.check_order(digest, earlier=None)  # The stopped run may not have drawn this batch.
        self.order.is_reopened = self.order.upcoming is not None
        return start if self.order.upcoming else Position(start.epoch + 1)

    def fetch(self, requests: Iterator[BatchRequest]) -> Iterator[Batch]:
        """Load and yield the batch for each request, leaving open whether it ends the epoch."""
        if not self.holds_model:
            yield from super().fetch(requests)
            return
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
