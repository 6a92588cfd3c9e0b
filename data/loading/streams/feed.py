"""The feed for a dataset that can only be read in order."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

from concern.errors import InputError
from data.loading.contents import contents, iterators_in
from data.loading.feeds import Batch, Feed, batch_at
from data.loading.fetcher import EpochSetter
from data.loading.sampler import Position, Share
from data.loading.streams.reader import Read, StreamReader
from data.loading.streams.resume import (
    COMPARED_SAMPLES,
    Opened,
    SavedStream,
    StreamOpener,
    StreamStates,
    sample_digests,
)
from data.loading.watch import Change, Watch

log = logging.getLogger("labrig")


class Bookmark(NamedTuple):
    """A stream's place after a batch."""

    state: list[Any] | None
    epoch_start: list[Any] | None
    drifts_from: int | None
    ahead: Read | None  # None at an epoch's end


class StreamFeed(Feed):
    """Reads an iterable dataset in the main process, one batch ahead so as to know where an epoch ends.

    Each of several processes reads all of it, and keeps its share.
    """

    epochs: EpochSetter

    def __init__(self, reader: StreamReader) -> None:
        dataset, seeds = reader.dataset, reader.seeds
        self.reader, self.dataset, self.name = reader, dataset, reader.name
        self.epochs, self.states = EpochSetter(dataset, seeds), StreamStates(dataset)
        self.opener = StreamOpener(self.reader, self.states, self.epochs)
        # A SavedStream until a resumed run reads on, and None while a batch is being read.
        self.place: Bookmark | SavedStream | None = None
        self.first_pass: tuple[int, list[int]] | None = None  # its number of samples, and its first digests
        self.warned = False
        if hasattr(dataset, "__len__"):
            self.samples = int(min(len(dataset), reader.limit))

    def batches_left(self, sample: int = 0) -> int | None:
        if self.samples is None:
            return None
        end = self.samples
        if self.reader.drop_last:
            end -= self.reader.batch_size - 1  # no full batch can start later
        return len(range(sample, end, self.reader.batch_size))

    def streams(self) -> list[Any]:
        return [self.dataset]

    def first_batch(self) -> Batch:
        watch = Watch(self.dataset)
        batch = super().first_batch()
        if not self.states.can_seek and (iterators_in(self.dataset) or self.moved_parts(watch)):
            self.warn_once(
                f"{self.name} was read once before training, for the shapes of lazy modules; "
                "unless its __iter__ starts afresh each time, the first epoch lacks those samples"
            )
        return batch

    def first_epoch(self) -> Generator[Batch, None, None]:
        # Every validation must read the same samples, wherever the last one stopped.
        before, total = self.states.take(), 0
        digests: list[int] = []
        try:
            with ExitStack() as stack:
                for feed in self.training_feeds():
                    if isinstance(feed, StreamFeed) and feed.is_within_epoch():
                        stack.enter_context(self.leaving_alone(feed))
                stack.enter_context(self.in_first_epoch())
                for read, last in self.epoch(Position(), Share(), self.opener.begin):
                    digests = digests or sample_digests(read)
                    total += len(read.samples)
                    yield self.as_batch(read, last, Share())
        finally:
            if before:
                self.states.rewind(before)
        self.compare_with_first_pass(total, digests)

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        for epoch in count(start.epoch):
            for read, last in self.epoch(max(start, Position(epoch)), share, self.open_for_training):
                yield self.as_batch(read, last, share)

    def open_for_training(self, start: Position, share: Share) -> Opened:
        saved, self.place = self.place, None
        if isinstance(saved, SavedStream):
            return self.opener.resume(saved, start, share)
        if start.sample:
            return self.opener.resume(SavedStream(None), start, share)
        return self.opener.next_epoch(start, share)

    def epoch(
        self, start: Position, share: Share, open_pass: Callable[[Position, Share], Opened]
    ) -> Iterator[tuple[Read, bool]]:
        """Each batch, and whether it is the last."""
        ahead, batches = open_pass(start, share)
        if ahead is None and not (start.sample or self.reader.is_part):
            raise InputError(
                f"{self.name} gave no batch of {self.reader.batch_size} in epoch {start.epoch}; "
                "its __iter__ must start again once it is used up, and no other loader may use up its source"
            )
        while ahead:
            read, self.place = ahead, None
            state = self.states.take() if self.states.keepers else None
            ahead = next(batches, None)
            if not ahead:
                state = self.states.take()
                self.opener.end_epoch()
            self.place = Bookmark(state, self.opener.epoch_start, self.opener.drifts_from, ahead)
            yield read, not ahead

    def as_batch(self, read: Read, last: bool, share: Share) -> Batch:
        places = range(read.position.sample, read.position.sample + len(read.samples))
        return batch_at(read.position, read.content, places, last, share)

    def compare_with_first_pass(self, total: int, digests: list[int]) -> None:
        first_total, first_digests = self.first_pass = self.first_pass or (total, digests)
        if total < first_total:
            raise InputError(
                f"{self.name} gave {total} samples to this validation, but {first_total} to the first; "
                "its __iter__ must start afresh each time"
            )
        if (total, digests) != (first_total, first_digests):
            self.warn_once(
                f"{self.name} gave this validation other samples than the first, or in another order; "
                "for scores that can be compared, its __iter__ must give the same each time"
            )

    @contextmanager
    def leaving_alone(self, training: "StreamFeed") -> Iterator[None]:
        """Refuses a pass that takes samples from the epoch that training is in, or moves its place."""
        own = iterators_in(self.dataset)
        self.refuse_sharing([path for key, path in iterators_in(training.dataset).items() if key in own])
        watch = Watch(training.dataset)
        try:
            yield
        except InputError:
            self.refuse_sharing(self.moved_parts(watch))
            raise
        self.refuse_sharing(self.moved_parts(watch))

    def is_within_epoch(self) -> bool:
        will_replay = isinstance(self.place, SavedStream) and not self.states.keepers
        return bool(self.place and self.place.ahead) and not will_replay

    def refuse_sharing(self, paths: list[str]) -> None:
        if paths:
            raise InputError(
                f"training and validation read one stream, which has only one place ({paths[-1]}), so each "
                "would miss samples; give each loader a dataset of its own, not a reference to the same one"
            )

    def moved_parts(self, watch: Watch) -> list[str]:
        """The counters, generators and states of streams in this dataset that the watch has seen change."""
        own = {id(one) for _, one in contents(self.dataset)}
        return [one.path for one in watch.changes() if id(one.owner) in own and moves_stream(one)]

    def warn_once(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            log.warning(message)

    def bookmark(self) -> Bookmark | SavedStream | None:
        return self.place

    def state_at(self, bookmark: Bookmark | SavedStream | None, compared: int = COMPARED_SAMPLES) -> Any:
        if isinstance(bookmark, SavedStream):
            return bookmark.for_checkpoint()
        if bookmark is None:  # before the first step, when this shows whether a checkpoint can hold the state
            return SavedStream(self.states.as_built).for_checkpoint()
        latest = self.states.take() if bookmark is self.place else None  # or else a fetch was cut short
        state, epoch_start, drifts_from, ahead = bookmark
        if ahead is None:
            return SavedStream(latest or state, drifts_from=drifts_from).for_checkpoint()
        digests, size = sample_digests(ahead, compared), len(ahead.samples)
        return SavedStream(state, epoch_start, digests, size, latest, drifts_from).for_checkpoint()

    def load_state_dict(self, state: Any) -> None:
        self.place = SavedStream.from_checkpoint(state)
        if self.place.is_bare and not self.states.is_own:
            self.place.state = None
        self.states.load(self.place.state)


def moves_stream(change: Change) -> bool:
    if change.kind == "state":  # each pass over a Hugging Face stream has a place of its own
        return StreamStates(change.owner).can_seek
    return change.is_progress and (change.kind == "generator" or isinstance(change.owner, Iterable))
