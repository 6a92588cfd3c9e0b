"""Starting each epoch of a stream (iterable dataset), and resuming one from a checkpoint.

There are two ways to resume. To "seek" is to load the stream's `state_dict`. To "replay" is to read the epoch
again from its start, discarding the samples already trained on. A seek is verified: the checkpoint has
checksums of the samples that came next, and if the stream does not give those, the epoch is replayed.
"""

import logging
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from concern.digests import digest
from data.loading.changes.snapshot import DatasetSnapshot
from data.loading.contents import iterators_in
from data.loading.fetcher import EpochSetter
from data.loading.sampler import Position, Share
from data.loading.streams.reader import StreamBatch, StreamReader, sample_digests
from data.loading.streams.state import SavedStream, StreamStates

log = logging.getLogger("labrig")


class OpenPass(NamedTuple):
    """A pass over an iterable dataset, whose first batch has already been read."""

    first: StreamBatch | None  # None if the pass is empty
    rest: Iterator[StreamBatch]


class StreamOpener:
    """Opens an iterable dataset for each epoch: at its beginning, or at a checkpoint's position."""

    def __init__(self, reader: StreamReader, states: StreamStates, epochs: EpochSetter) -> None:
        """Prepare to open an iterable dataset (a stream) for each epoch, or at a checkpoint's position."""
        self.reader = reader
        self.states = states
        self.epochs = epochs
        self.epoch_start: list[Any] | None = None  # the stream's state when the current epoch began
        self.epoch_was_set = True  # whether that epoch began with a call of `set_epoch`
        # This is the checksum of the stream's state after loading a checkpoint and reading one batch.
        self.digest_after_seek: int | None = None
        # A stream without a `state_dict` "drifts" if reading modifies it, as shuffling a list in place does.
        # Each epoch then depends on the earlier ones, so a resume must replay all epochs from this one on.
        self.drifts_from: int | None = None
        # This is the epoch being checked for drift, and a snapshot of the stream at the start of that epoch.
        self.drift_check: tuple[int, DatasetSnapshot] | None = None
        self.needs_drift_check = not states.stateful_streams

    def open(self, start: Position, share: Share, replay: bool = False) -> OpenPass:
        """Start iterating over the dataset at `start`, and return the first batch and the rest.

        With `replay`, the samples before `start` are read and discarded. Otherwise the dataset must already
        be at that position. `share` selects this rank's part of each batch.
        """
        batches = self.reader.read(start, share, replay)
        return OpenPass(next(batches, None), batches)

    def next_epoch(self, start: Position, share: Share) -> OpenPass:
        """Call `set_epoch` and open the iterable dataset at the beginning of a training epoch.

        The dataset's state is copied first, so that a resume can read this epoch again from its start.
        `share` selects this rank's part of each batch.
        """
        self.epoch_start = self.states.copy_states()
        self.epochs.set(start.epoch)
        self.epoch_was_set = True
        self.start_drift_check(start.epoch)
        return self.begin(start, share)

    def start_drift_check(self, epoch: int) -> None:
        """Snapshot the dataset, so that `end_epoch` can see whether reading it modifies it ("drift").

        This is done once per process, and only for a dataset without a `state_dict`. If that dataset drifts,
        as by shuffling a list in place, a resume has to read the earlier epochs again.
        """
        if self.needs_drift_check and self.drifts_from is None:
            self.drift_check = epoch, DatasetSnapshot(self.reader.dataset, thorough=True)
            self.needs_drift_check = False

    def end_epoch(self) -> None:
        """Record whether reading the epoch modified the dataset, if `start_drift_check` took a snapshot.

        If it did, `drifts_from` is set to that epoch, from which a resume must read all epochs again.
        """
        if self.drift_check:
            epoch, before = self.drift_check
            self.drift_check = None
            self.drifts_from = epoch if self.has_drifted(before) else None

    def has_drifted(self, before: DatasetSnapshot) -> bool:
        """Return whether the iterable dataset may have been modified since the snapshot `before`.

        A dataset that holds an open iterator always counts as modified, since iterators cannot be compared.
        """
        return bool(before.changes() or before.changes_in_large_parts() or iterators_in(self.reader.dataset))

    def replay_epochs(self, first: int, end: int) -> None:
        """On resume, read and discard the epochs from `first` up to but excluding `end`.

        This rebuilds the state of an iterable dataset that has no `state_dict` but is modified by being read.
        """
        for epoch in range(first, end):
            log.info(
                f"{self.reader.name} changes as it is read, and has no state_dict: replaying epoch {epoch}"
            )
            self.epochs.set(epoch)
            before = DatasetSnapshot(self.reader.dataset, thorough=True)
            self.open(Position(epoch, sys.maxsize), Share(), replay=True)  # This skips every sample.
            if not self.has_drifted(before):  # It has stopped changing, as when a cache is full.
                return

    def begin(self, start: Position, share: Share) -> OpenPass:
        """Open the iterable dataset at the beginning of an epoch. The caller has called `set_epoch`.

        After a `load_state_dict`, some datasets start every later pass from the loaded position, not from the
        beginning. Such a dataset is "stuck": its new pass is empty, or reaches the same state as the resume
        did. It is then reset to its initial state. `share` selects this rank's part of each batch.
        """
        opened = self.open(start, share)
        if not opened.first and self.states.stateful_streams:
            # If the state was saved at the end of a pass, the next pass may be empty, so try once more.
            opened = self.open(start, share)
        digest_after_seek, self.digest_after_seek = self.digest_after_seek, None
        is_stuck = not opened.first
        if (
            opened.first
            and digest_after_seek is not None
            and digest_after_seek == digest(self.states.copy_states())
        ):
            # The match may be a coincidence. Only a stuck stream reaches the same state in a second pass too.
            self.open(start, share)
            is_stuck = digest_after_seek == digest(self.states.copy_states())
            if not is_stuck:
                opened = self.restart(self.epoch_start, start, share)
        if is_stuck and self.states.stateful_streams:
            self.epoch_start = self.states.initial_states
            opened = self.restart(self.epoch_start, start, share)
        return opened

    def restart(self, state: list[Any] | None, start: Position, share: Share) -> OpenPass:
        """Rewind the iterable dataset to `state`, from the start of an epoch, and skip forward to `start`.

        The skipped samples are read and discarded. `share` selects this rank's part of each batch.
        """
        self.states.rewind(state)
        self.set_epoch_as_before(start.epoch)
        self.start_drift_check(start.epoch)
        return self.open(start, share, replay=True)

    def set_epoch_as_before(self, epoch: int) -> None:
        """Call `set_epoch` when reopening an epoch, unless the epoch originally began without that call."""
        if self.epoch_was_set:
            self.epochs.set(epoch)

    def resume(self, saved: SavedStream, start: Position, share: Share) -> OpenPass:
        """Open the iterable dataset at the position `start`, from the checkpoint's state `saved`.

        This first tries to seek, by loading the dataset's `state_dict`. If that is impossible or gives the
        wrong samples, it replays: it reads the epoch from its beginning and discards the samples before
        `start`. It warns if neither gives the samples that the checkpoint expects. `share` selects this
        rank's part of each batch.
        """
        self.states.reset_hugging_face_streams()
        self.epoch_start = saved.epoch_start
        self.epoch_was_set = saved.epoch_was_set
        self.drifts_from = saved.drifts_from
        if saved.drifts_from is not None and not self.states.stateful_streams:
            self.replay_epochs(saved.drifts_from, start.epoch)
        if not start.sample:
            return self.next_epoch(start, share)

        # A stream with a state can be replayed only from its state at the start of the epoch.
        can_replay = not (saved.state and self.states.is_outermost and not saved.epoch_start)
        can_seek = not can_replay or bool(saved.state and self.states.can_seek)
        if can_seek:
            opened = self.seek(saved, start, share)
            if continues_as_saved(opened, saved):
                return self.restore_later_changes(saved, opened, share)
        if can_replay:
            opened = self.replay(saved, start, share)
            if continues_as_saved(opened, saved):
                return opened
        log.warning(
            f"{self.reader.name} does not give the samples that came next before the stop, so this run "
            "differs from a straight one; unless its data was changed, keep all it needs in a `state_dict`"
        )
        return self.seek(saved, start, share) if can_seek and can_replay else opened

    def seek(self, saved: SavedStream, start: Position, share: Share) -> OpenPass:
        """Resume the iterable dataset at `start` by loading its `state_dict` from the checkpoint.

        Return the first batch and an iterator over the rest. `share` selects this rank's part of each batch.
        """
        self.set_epoch_as_before(start.epoch)
        self.states.load(saved.state)
        opened = self.open(start, share)
        self.states.reset_hugging_face_streams()
        self.digest_after_seek = digest(self.states.copy_states())
        return opened

    def restore_later_changes(self, saved: SavedStream, opened: OpenPass, share: Share) -> OpenPass:
        """Finish a resume by restoring any change that a hook made to the dataset just before the save.

        The dataset is read one batch ahead, so `saved.state` is from before that batch and `saved.latest`
        from the moment of the save. `opened` has just read that batch again. If the dataset's state now
        differs from `saved.latest`, that state is loaded, and the remaining batches are read from there.
        """
        first = opened.first
        if not (first and saved.latest and len(first.samples) == saved.ahead_size):
            return opened
        if digest(saved.latest) == self.digest_after_seek:
            return opened
        self.states.load(saved.latest)
        epoch, sample = first.position
        return OpenPass(first, self.reader.read(Position(epoch, sample + len(first.samples)), share))

    def replay(self, saved: SavedStream, start: Position, share: Share) -> OpenPass:
        """Resume the iterable dataset by rereading its epoch and discarding the samples before `start`.

        This is the fallback for a dataset whose `state_dict` is missing or does not restore its position.
        `saved` is the checkpoint's state, and `share` selects this rank's part of each batch.
        """
        has_state = saved.state or self.states.hugging_face_streams
        reason = "a state_dict that loses its place" if has_state else "no state_dict"
        log.info(f"{self.reader.name} has {reason}: replaying {start.sample} samples of epoch {start.epoch}")
        self.digest_after_seek = None
        opened = self.restart(saved.epoch_start, start, share)
        if not opened.first and self.states.stateful_streams:
            # If the state was saved at the end of a pass, the next pass may be empty, so try once more.
            opened = self.open(start, share, replay=True)
        return opened


def continues_as_saved(opened: OpenPass, saved: SavedStream) -> bool:
    """Return whether a resumed iterable dataset starts with the samples that the checkpoint expects next.

    `saved.ahead` has the checksums of those samples. Without any, there is nothing to check, so this is True.
    """
    if not saved.ahead:
        return True
    digests = sample_digests(opened.first)
    # The batch size may have changed, and with it the number of digests.
    return bool(digests) and saved.ahead[: len(digests)] == digests[: len(saved.ahead)]
