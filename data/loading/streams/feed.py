"""The feed for a stream that the main process reads itself."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

from concern.errors import InputError
from data.dataset_interface import length_if_known
from data.loading.changes.parts import Change
from data.loading.changes.snapshot import DatasetSnapshot
from data.loading.contents import contents, iterators_in
from data.loading.feeds import Batch, DatasetFeed, Feed, batch_at
from data.loading.fetcher import EpochSetter
from data.loading.sampler import Position, Share
from data.loading.sharing import in_first_epoch
from data.loading.streams.reader import (
    COMPARED_SAMPLES,
    StreamBatch,
    StreamReader,
    sample_digests,
    thorough_digests,
)
from data.loading.streams.resume import OpenPass, StreamOpener
from data.loading.streams.state import SavedStream, StreamStates

log = logging.getLogger("labrig")

# Takes the digests of the first samples of a pass, and raises an InputError if it objects to them.
SampleCheck = Callable[[list[int]], None]


class StreamSnapshot(NamedTuple):
    """Where a stream is after a batch. `SavedStream` explains the fields, and is made from this on a save."""

    state: list[Any] | None
    epoch_start: list[Any] | None
    drifts_from: int | None
    epoch_was_set: bool
    ahead: StreamBatch | None  # the next batch, which has been read already, or None at an epoch's end


class StreamFeed(DatasetFeed):
    """Reads a stream in this process, one batch ahead so as to know where an epoch ends.

    With several processes, each reads the whole stream and keeps its share of every batch.

    Args:
        training: For a validation feed, the feed that its passes interrupt.
        check_samples: Is shown the first samples of each pass.
    """

    epochs: EpochSetter

    def __init__(
        self, reader: StreamReader, training: Feed | None = None, check_samples: SampleCheck | None = None
    ) -> None:
        self.reader = reader
        self.dataset = reader.dataset
        self.name = reader.name
        self.streams = [reader.dataset]
        self.training = training
        self.check_samples = check_samples
        self.epochs = EpochSetter(reader.dataset, reader.seeds)
        self.states = StreamStates(reader.dataset)
        self.opener = StreamOpener(reader, self.states, self.epochs)
        # This is a SavedStream until a resumed run reads on, and None while a batch is being read.
        self.latest_snapshot: StreamSnapshot | SavedStream | None = None
        self.first_pass: tuple[int, list[int]] | None = None  # its number of samples, and its first digests
        self.has_warned = False
        if (length := length_if_known(reader.dataset)) is not None:
            self.samples = int(min(length, reader.max_samples))

    def batches_left(self, sample: int = 0) -> int | None:
        if self.samples is None:
            return None
        end = self.samples
        if self.reader.drop_last:
            end -= self.reader.batch_size - 1  # No full batch can start later.
        return len(range(sample, end, self.reader.batch_size))

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        for epoch in count(start.epoch):
            batches = self.read_epoch(max(start, Position(epoch)), share, self.open_for_training)
            for batch, is_last in self.while_loading(batches):
                yield as_batch(batch, is_last, share)

    def first_epoch(self) -> Generator[Batch, None, None]:
        """Yield epoch 0, and then rewind the stream, so that every validation reads the same samples."""
        states_before = self.states.take()
        total = 0
        digests: list[int] = []
        try:
            with ExitStack() as stack:
                for feed in self.training.dataset_feeds() if self.training else ():
                    if isinstance(feed, StreamFeed) and feed.is_within_epoch():
                        stack.enter_context(self.without_disturbing(feed))
                stack.enter_context(in_first_epoch(self, self.training))
                batches = self.read_epoch(Position(), Share(), self.opener.begin)
                for batch, is_last in self.while_loading(batches):
                    digests = digests or sample_digests(batch)
                    total += len(batch.samples)
                    yield as_batch(batch, is_last, Share())
        finally:
            if states_before:
                self.states.rewind(states_before)
        self.compare_with_first_pass(total, digests)

    def first_batch(self) -> Batch:
        """Return the first batch, and warn if reading it may have used up samples of the first epoch."""
        before = DatasetSnapshot(self.dataset)
        batch = super().first_batch()
        if not self.states.can_seek and (iterators_in(self.dataset) or self.moved_parts(before)):
            self.warn_once(
                f"{self.name} was read once before training, for the shapes of lazy modules; "
                "unless its __iter__ starts afresh each time, the first epoch lacks those samples"
            )
        return batch

    def open_for_training(self, start: Position, share: Share) -> OpenPass:
        """Start a training epoch: where a loaded checkpoint says, or else at `start`."""
        saved, self.latest_snapshot = self.latest_snapshot, None
        if isinstance(saved, SavedStream):
            return self.opener.resume(saved, start, share)
        if start.sample:
            return self.opener.resume(SavedStream(None), start, share)
        return self.opener.next_epoch(start, share)

    def read_epoch(
        self, start: Position, share: Share, open_pass: Callable[[Position, Share], OpenPass]
    ) -> Iterator[tuple[StreamBatch, bool]]:
        """Yield each batch of an epoch with whether it is the last, and keep `latest_snapshot` up to date."""
        ahead, rest = open_pass(start, share)
        if self.check_samples:
            self.check_samples(thorough_digests(ahead))
        if ahead is None and not (start.sample or self.reader.is_part):
            raise InputError(
                f"{self.name} gave no batch of {self.reader.batch_size} in epoch {start.epoch}; "
                "its __iter__ must start again once it is used up, and no other loader may use up its source"
            )
        opener = self.opener
        while ahead:
            batch, self.latest_snapshot = ahead, None
            state = self.states.take() if self.states.stateful_streams else None
            ahead = next(rest, None)
            if not ahead:
                state = self.states.take()
                opener.end_epoch()
            self.latest_snapshot = StreamSnapshot(
                state, opener.epoch_start, opener.drifts_from, opener.epoch_was_set, ahead
            )
            yield batch, not ahead

    def compare_with_first_pass(self, total: int, digests: list[int]) -> None:
        """Refuse a validation that had fewer samples than the first, and warn of one that had others."""
        self.first_pass = self.first_pass or (total, digests)
        first_total, first_digests = self.first_pass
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
    def without_disturbing(self, training: "StreamFeed") -> Iterator[None]:
        """Raise an InputError if the block takes samples from training's epoch, or moves its position."""
        iterators = iterators_in(self.dataset)
        refuse_shared_position(
            [path for key, path in iterators_in(training.dataset).items() if key in iterators]
        )
        before = DatasetSnapshot(training.dataset)
        try:
            yield
        except InputError:
            refuse_shared_position(self.moved_parts(before))
            raise
        refuse_shared_position(self.moved_parts(before))

    def is_within_epoch(self) -> bool:
        """Return whether the stream stands in the middle of a pass, which must not be disturbed."""
        snapshot = self.latest_snapshot
        will_replay = isinstance(snapshot, SavedStream) and not self.states.stateful_streams
        return bool(snapshot and snapshot.ahead) and not will_replay

    def moved_parts(self, before: DatasetSnapshot) -> list[str]:
        """Return the paths of the counters, generators and states in this dataset that have moved since."""
        ids_in_dataset = {id(part) for _, part in contents(self.dataset)}
        changes = [change for change in before.changes() if id(change.owner) in ids_in_dataset]
        return [change.path for change in changes if moves_stream(change)]

    def warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning(message)

    def snapshot(self) -> StreamSnapshot | SavedStream | None:
        return self.latest_snapshot

    def state_at(
        self, snapshot: StreamSnapshot | SavedStream | None, compared_samples: int = COMPARED_SAMPLES
    ) -> Any:
        """Return the checkpoint's form of a snapshot, with the digests of the samples that come next."""
        if isinstance(snapshot, SavedStream):
            return snapshot.for_checkpoint()
        if snapshot is None:
            # No step was taken yet. Storing the state now shows early whether a checkpoint can hold it.
            return SavedStream(self.states.as_built).for_checkpoint()
        # If the snapshot is not the latest, a fetch was cut short, and the current state is of no use.
        latest = self.states.take() if snapshot is self.latest_snapshot else None
        if snapshot.ahead is None:
            return SavedStream(latest or snapshot.state, drifts_from=snapshot.drifts_from).for_checkpoint()
        return SavedStream(
            state=snapshot.state,
            epoch_start=snapshot.epoch_start,
            ahead=sample_digests(snapshot.ahead, compared_samples),
            ahead_size=len(snapshot.ahead.samples),
            latest=latest,
            drifts_from=snapshot.drifts_from,
            epoch_was_set=snapshot.epoch_was_set,
        ).for_checkpoint()

    def load_state_dict(self, state: Any) -> None:
        self.latest_snapshot = SavedStream.from_checkpoint(state)
        self.states.load(self.latest_snapshot.state)


def as_batch(batch: StreamBatch, is_last: bool, share: Share) -> Batch:
    """Return a stream's batch in the loop's form, where samples are known by their position in the epoch."""
    first = batch.position.sample
    return batch_at(batch.position, batch.content, range(first, first + len(batch.samples)), is_last, share)


def refuse_shared_position(paths: list[str]) -> None:
    """Raise an InputError if there are any paths of parts that both training and validation would move."""
    if paths:
        raise InputError(
            f"training and validation read one stream, which has only one place ({paths[-1]}), so each "
            "would miss samples; give each loader a dataset of its own, not a reference to the same one"
        )


def moves_stream(change: Change) -> bool:
    """Return whether a change in a dataset may move a stream's position, as any number of a stream may."""
    if change.kind == "state":  # Each pass over a Hugging Face stream has a position of its own.
        return StreamStates(change.owner).can_seek
    return change.kind == "generator" or (change.is_number and isinstance(change.owner, Iterable))
