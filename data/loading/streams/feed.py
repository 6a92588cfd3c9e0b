"""The feed (source of batches) for a stream (iterable dataset) that is read without workers."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

from concern.errors import InputError
from data.dataset_interface import length_if_known
from data.loading.changes.parts import Change
from data.loading.changes.snapshot import DatasetSnapshot
from data.loading.contents import iterators_in, reachable_objects
from data.loading.feeds import Batch, DatasetFeed, Feed, batch_at, with_known_end
from data.loading.fetcher import EpochSetter
from data.loading.model_use import path_to_model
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

# This takes the checksums of a pass's first samples, and raises an InputError if they differ between ranks.
SampleCheck = Callable[[list[int]], None]


class StreamSnapshot(NamedTuple):
    """An iterable dataset's position after a batch.

    A save converts this to a `SavedStream`, whose comments explain the fields.
    """

    state: list[Any] | None
    epoch_start: list[Any] | None
    drifts_from: int | None
    epoch_was_set: bool
    # This is the next batch, which has no samples while it is unread, or None at an epoch's end.
    ahead: StreamBatch | None


UNREAD = StreamBatch(Position(), [], None)


class StreamFeed(DatasetFeed):
    """Reads an iterable dataset in this process.

    To know where an epoch ends, each batch is read before it is needed, but only after the step before it.

    In a distributed run, every rank reads the whole dataset and keeps its own part of each batch.

    Args:
        training: For a validation feed, the training feed, which must not be disturbed.
        check_samples: A function that is called with the checksums of each pass's first samples.
    """

    epochs: EpochSetter

    def __init__(
        self, reader: StreamReader, training: Feed | None = None, check_samples: SampleCheck | None = None
    ) -> None:
        """Prepare to read the batches of an iterable dataset (a stream) in this process.

        For validation, `training` is the source of the training batches, which must not be disturbed.
        `check_samples` is called with the checksums of each pass's first samples.
        """
        self.reader = reader
        self.dataset = reader.dataset
        self.name = reader.name
        self.streams = [reader.dataset]
        self.training = training
        self.check_samples = check_samples
        self.epochs = EpochSetter(reader.dataset, reader.opening_seeds or reader.seeds)
        self.states = StreamStates(reader.dataset)
        self.opener = StreamOpener(reader, self.states, self.epochs)
        # This is a SavedStream until a resumed run starts reading, and None until the next is taken.
        self.latest_snapshot: StreamSnapshot | SavedStream | None = None
        self.remaining: Iterator[StreamBatch] = iter(())  # the unread batches of the current pass
        self.ahead: StreamBatch | None = None  # the next batch, as in a StreamSnapshot
        self.reopened: OpenPass | None = None  # the pass that `read_ahead_on_resume` has opened
        # This is the number of samples in the first validation, and the checksums of its first samples.
        self.first_pass: tuple[int, list[int]] | None = None
        self.has_warned = False
        if (length := length_if_known(reader.dataset)) is not None:
            self.samples = int(min(length, reader.max_samples))

    def batches_left(self, sample: int = 0) -> int | None:
        """Return how many batches follow the epoch's first `sample` samples, or None without a `__len__`."""
        if self.samples is None:
            return None
        end = self.samples
        if self.reader.drop_last:
            end -= self.reader.batch_size - 1  # No full batch can start later.
        return len(range(sample, end, self.reader.batch_size))

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        """Yield training batches from `start` on, without end. `share` selects this rank's part of each.

        Each batch `may_end_epoch`. `by_epoch` is ignored, since this feed never reads into the next epoch.
        """
        self.holds_model = bool(self.holds_model or path_to_model(self.dataset, self.reader.collate))
        for epoch in count(start.epoch):
            batches = self.read_on_demand(max(start, Position(epoch)), share, self.open_for_training)
            for batch in self.while_loading(batches):
                yield as_batch(batch, False, share)._replace(may_end_epoch=True)

    def read_ahead(self, batch: Batch) -> Batch:
        """Read the next batch, and return `batch` with the true position of what follows it.

        If reading fails, `snapshot` still gives the position after `batch`, for a last checkpoint.
        """
        with self.loading():
            self.read_next()
        return with_known_end(batch, is_last=self.ahead is None)

    def read_ahead_on_resume(self, start: Position, share: Share) -> Position:
        """Open the stream at `start` unless its next batch was read before the stop, and see if it ends."""
        saved = self.latest_snapshot
        if not (isinstance(saved, SavedStream) and saved.ahead == []):
            return start
        with self.loading():
            opened = self.open_for_training(start, share)
        self.ahead = opened.first
        if opened.first:
            self.reopened, self.latest_snapshot = opened, self.snapshot_with(saved.state)
            return start
        self.opener.end_epoch()
        self.latest_snapshot = self.snapshot_with(self.states.copy_states())
        return Position(start.epoch + 1)

    def first_epoch(self) -> Generator[Batch, None, None]:
        """Yield the batches of epoch 0 for a validation, and then rewind the iterable dataset.

        Every validation should read the same samples, so this pass is compared with the first one. Raise an
        InputError if the pass would disturb a training epoch that shares the dataset's read position.
        """
        states_before = self.states.copy_states()
        total = 0
        digests: list[int] = []
        try:
            with ExitStack() as stack:
                for feed in self.training.dataset_feeds() if self.training else ():
                    if isinstance(feed, StreamFeed) and feed.is_mid_epoch():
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
        """Return the first batch outside of an epoch, for example to initialise lazy modules.

        Warn if the iterable dataset may have consumed those samples for good, so that training would miss
        them.
        """
        before = DatasetSnapshot(self.dataset)
        batch = super().first_batch()
        if not self.states.can_seek and (iterators_in(self.dataset) or self.advanced_attributes(before)):
            self.warn_once(
                f"{self.name} was read once before training, for the shapes of lazy modules; "
                "unless its __iter__ starts afresh each time, the first epoch lacks those samples"
            )
        return batch

    def open_for_training(self, start: Position, share: Share) -> OpenPass:
        """Open the iterable dataset for a training epoch at `start`, resuming if a checkpoint was loaded.

        Return the first batch and an iterator over the rest. `share` selects this rank's part of each batch.
        """
        saved, self.latest_snapshot = self.latest_snapshot, None
        reopened, self.reopened = self.reopened, None
        if reopened:
            return reopened
        if isinstance(saved, SavedStream):
            return self.opener.resume(saved, start, share)
        if start.sample:
            return self.opener.resume(SavedStream(None), start, share)
        return self.opener.next_epoch(start, share)

    def read_epoch(
        self, start: Position, share: Share, open_pass: Callable[[Position, Share], OpenPass]
    ) -> Iterator[tuple[StreamBatch, bool]]:
        """Yield `(batch, is_last)` for each batch of `read_on_demand`, reading ahead to know the last."""
        for batch in self.read_on_demand(start, share, open_pass):
            self.read_next()
            yield batch, self.ahead is None

    def read_on_demand(
        self, start: Position, share: Share, open_pass: Callable[[Position, Share], OpenPass]
    ) -> Iterator[StreamBatch]:
        """Yield the batches of an epoch. None is read before it is asked for, here or by `read_next`.

        `self.latest_snapshot` is updated for each batch, so that a checkpoint can resume after that batch.

        Args:
            start: The epoch and the sample offset at which to start.
            share: This process's rank and the world size, which select its part of each batch.
            open_pass: Opens the iterable dataset at `start`, and returns its first batch and the rest.
        """
        self.ahead, self.remaining = open_pass(start, share)
        if self.check_samples:
            self.check_samples(thorough_digests(self.ahead))
        if self.ahead is None and not (start.sample or self.reader.is_part):
            raise InputError(
                f"{self.name} gave no batch of {self.reader.batch_size} in epoch {start.epoch}; "
                "its __iter__ must start again once it is used up, and no other loader may use up its source"
            )
        while self.ahead:
            batch, self.ahead = self.ahead, UNREAD
            self.latest_snapshot = None
            yield batch
            if self.ahead is UNREAD:
                self.read_next()

    def read_next(self) -> None:
        """Read the next batch of the pass into `self.ahead`, and take the snapshot for a checkpoint."""
        state = self.states.copy_states() if self.states.stateful_streams else None
        self.latest_snapshot = self.snapshot_with(state)
        self.ahead = next(self.remaining, None)
        if self.ahead is None:
            state = self.states.copy_states()
            self.opener.end_epoch()
        self.latest_snapshot = self.snapshot_with(state)

    def snapshot_with(self, state: list[Any] | None) -> StreamSnapshot:
        """Return the snapshot of the position before `self.ahead`, where the dataset had this `state`."""
        opener = self.opener
        return StreamSnapshot(state, opener.epoch_start, opener.drifts_from, opener.epoch_was_set, self.ahead)

    def compare_with_first_pass(self, total: int, digests: list[int]) -> None:
        """Check that this validation read the same samples from the iterable dataset as the first did.

        `total` is the number of samples, and `digests` are the checksums of the first few. Raise an
        InputError if there were fewer samples than in the first validation, and warn about any other
        difference.
        """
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
        """Raise an InputError if the validation in the `with` block moves the training data's position.

        That happens when both iterable datasets share an open iterator, a counter or a random generator.
        """
        iterators = iterators_in(self.dataset)
        refuse_shared_position(
            [path for key, path in iterators_in(training.dataset).items() if key in iterators]
        )
        before = DatasetSnapshot(training.dataset)
        try:
            yield
        except InputError:
            refuse_shared_position(self.advanced_attributes(before))
            raise
        refuse_shared_position(self.advanced_attributes(before))

    def is_mid_epoch(self) -> bool:
        """Return whether the iterable dataset is midway through a pass, which a validation could disturb.

        A loaded checkpoint does not count if the dataset has no state, since its epoch will be replayed
        anyway.
        """
        snapshot = self.snapshot()
        will_replay = isinstance(snapshot, SavedStream) and not self.states.stateful_streams
        return bool(snapshot and snapshot.ahead) and not will_replay

    def advanced_attributes(self, before: DatasetSnapshot) -> list[str]:
        """Return the paths of this dataset's attributes that suggest it has advanced since `before`.

        Those are the counters, random generators and `state_dict`s that differ from the snapshot `before`.
        """
        ids_in_dataset = {id(value) for _, value in reachable_objects(self.dataset)}
        changes = [change for change in before.changes() if id(change.owner) in ids_in_dataset]
        return [change.path for change in changes if may_move_position(change)]

    def warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning(message)

    def snapshot(self) -> StreamSnapshot | SavedStream | None:
        """Return the position after the latest batch, whether or not the next one has been read."""
        if self.latest_snapshot is None and self.ahead is UNREAD:
            self.latest_snapshot = self.snapshot_with(self.states.copy_states())
        return self.latest_snapshot

    def state_at(
        self, snapshot: StreamSnapshot | SavedStream | None, compared_samples: int = COMPARED_SAMPLES
    ) -> Any:
        """Return the iterable dataset's state for a checkpoint, as of an earlier `snapshot()`.

        In the middle of an epoch, this includes checksums of up to `compared_samples` upcoming samples, with
        which a resume verifies that it has reached the right position.
        """
        if isinstance(snapshot, SavedStream):
            return snapshot.for_checkpoint()
        if snapshot is None:
            # No step was taken yet. Saving the state anyway makes a state that cannot be saved fail early.
            return SavedStream(self.states.initial_states).for_checkpoint()
        # If the snapshot is not the latest, a fetch was interrupted, and the current state is of no use.
        is_current = snapshot is self.latest_snapshot and snapshot.ahead is not UNREAD
        latest = self.states.copy_states() if is_current else None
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
        """Restore the dataset's state from a checkpoint. Its position is verified when reading resumes."""
        self.latest_snapshot = SavedStream.from_checkpoint(state)
        self.states.load(self.latest_snapshot.state)


def as_batch(batch: StreamBatch, is_last: bool, share: Share) -> Batch:
    """Convert a batch from an iterable dataset to the Batch that the training loop takes.

    The samples have no indices, so their offsets in the epoch are used instead. `is_last` says whether the
    batch ends its epoch, and `share` selects this rank's part of the samples.
    """
    first = batch.position.sample
    return batch_at(batch.position, batch.content, range(first, first + len(batch.samples)), is_last, share)


def refuse_shared_position(paths: list[str]) -> None:
    """Raise an InputError if training and validation share the read position of an iterable dataset.

    `paths` names the shared iterators or counters that the caller found. If it is empty, nothing is raised.
    """
    if paths:
        raise InputError(
            f"training and validation read one stream, which has only one place ({paths[-1]}), so each "
            "would miss samples; give each loader a dataset of its own, not a reference to the same one"
        )


def may_move_position(change: Change) -> bool:
    """Return whether a detected change may mean that an iterable dataset's read position has moved.

    That is so for a random generator, for any numeric attribute of an iterable object, and for a `state_dict`
    that records the position.
    """
    if change.kind == "state":  # Each pass over a Hugging Face stream has a position of its own.
        return StreamStates(change.owner).can_seek
    return change.kind == "generator" or (change.is_number and isinstance(change.owner, Iterable))
