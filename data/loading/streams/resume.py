"""Starting each pass over a stream, and going back to where a checkpoint left it.

A stream's `state_dict` is not taken on trust. The checkpoint also holds digests of the samples that came
next, and if loading the state does not give those, the epoch so far is read again.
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
    """A pass over a stream of which the first batch has been read."""

    first: StreamBatch | None  # None if the pass is empty
    rest: Iterator[StreamBatch]


class StreamOpener:
    """Starts each pass over a stream: at its beginning, or where a checkpoint says."""

    def __init__(self, reader: StreamReader, states: StreamStates, epochs: EpochSetter) -> None:
        self.reader = reader
        self.states = states
        self.epochs = epochs
        self.epoch_start: list[Any] | None = None  # the stream's state when the current epoch began
        self.epoch_was_set = True  # whether that epoch began with a call of `set_epoch`
        self.digest_after_seek: int | None = None  # of the state one batch after a checkpoint's
        # A stream without a state may drift, which is to change as it is read, as by shuffling a list in
        # place. Each pass then depends on those before it, from this epoch on.
        self.drifts_from: int | None = None
        self.drift_check: tuple[int, DatasetSnapshot] | None = (
            None  # an epoch, and the stream as it was at its start
        )
        self.needs_drift_check = not states.stateful_streams

    def open(self, start: Position, share: Share, replay: bool = False) -> OpenPass:
        """Start a pass and read its first batch. With `replay`, the samples before `start` are dropped."""
        batches = self.reader.read(start, share, replay)
        return OpenPass(next(batches, None), batches)

    def next_epoch(self, start: Position, share: Share) -> OpenPass:
        """Start a training epoch at its beginning, and remember the state from which it could be replayed."""
        self.epoch_start = self.states.take()
        self.epochs.set(start.epoch)
        self.epoch_was_set = True
        self.start_drift_check(start.epoch)
        return self.begin(start, share)

    def start_drift_check(self, epoch: int) -> None:
        """Remember a stream without a state as it is before the first epoch that this process reads."""
        if self.needs_drift_check and self.drifts_from is None:
            self.drift_check = epoch, DatasetSnapshot(self.reader.dataset, thorough=True)
            self.needs_drift_check = False

    def end_epoch(self) -> None:
        """Note whether the stream drifted during the epoch that has just ended, if that one was checked."""
        if self.drift_check:
            epoch, before = self.drift_check
            self.drift_check = None
            self.drifts_from = epoch if self.has_drifted(before) else None

    def has_drifted(self, before: DatasetSnapshot) -> bool:
        """Return whether the stream has changed, or holds an open iterator, whose changes cannot be seen."""
        return bool(before.changes() or before.changes_in_large_parts() or iterators_in(self.reader.dataset))

    def replay_epochs(self, first: int, end: int) -> None:
        """Read whole epochs again, to bring a stream that drifts to where it was before the epoch `end`."""
        for epoch in range(first, end):
            log.info(
                f"{self.reader.name} changes as it is read, and has no state_dict: replaying epoch {epoch}"
            )
            self.epochs.set(epoch)
            before = DatasetSnapshot(self.reader.dataset, thorough=True)
            self.open(Position(epoch, sys.maxsize), Share(), replay=True)
            if not self.has_drifted(before):  # It has stopped changing, as when a cache is full.
                return

    def begin(self, start: Position, share: Share) -> OpenPass:
        """Open an epoch for which `set_epoch` has been called.

        Some streams start every pass from the state that was last loaded. One that does is noticed here, and
        is given the state that it was built with.
        """
        opened = self.open(start, share)
        if not opened.first and self.states.stateful_streams:
            # A state from the end of a pass may first give the empty rest of that pass.
            opened = self.open(start, share)
        digest_after_seek, self.digest_after_seek = self.digest_after_seek, None
        is_stuck = not opened.first
        if opened.first and digest_after_seek is not None and digest_after_seek == digest(self.states.take()):
            # A stream that has that state only by chance moves on in a second pass, or starts afresh.
            self.open(start, share)
            is_stuck = digest_after_seek == digest(self.states.take())
            if not is_stuck:
                opened = self.restart(self.epoch_start, start, share)
        if is_stuck and self.states.stateful_streams:
            self.epoch_start = self.states.as_built
            opened = self.restart(self.epoch_start, start, share)
        return opened

    def restart(self, state: list[Any] | None, start: Position, share: Share) -> OpenPass:
        """Load the state from the beginning of the epoch, and read the epoch again up to `start`."""
        self.states.rewind(state)
        self.set_epoch_as_before(start.epoch)
        self.start_drift_check(start.epoch)
        return self.open(start, share, replay=True)

    def set_epoch_as_before(self, epoch: int) -> None:
        """Call `set_epoch` for an epoch that is under way, if that epoch began with such a call."""
        if self.epoch_was_set:
            self.epochs.set(epoch)

    def resume(self, saved: SavedStream, start: Position, share: Share) -> OpenPass:
        """Open an epoch at `start`, by seeking if that gives the right samples, and else by replaying."""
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
        """Open an epoch at `start` by loading the checkpoint's state."""
        self.set_epoch_as_before(start.epoch)
        self.states.load(saved.state)
        opened = self.open(start, share)
        self.states.reset_hugging_face_streams()
        self.digest_after_seek = digest(self.states.take())
        return opened

    def restore_later_changes(self, saved: SavedStream, opened: OpenPass, share: Share) -> OpenPass:
        """After a seek, put back what a hook changed in the stream after the next batch was read ahead."""
        first = opened.first
        if not (first and saved.latest and len(first.samples) == saved.ahead_size):
            return opened
        if digest(saved.latest) == self.digest_after_seek:
            return opened
        self.states.load(saved.latest)
        epoch, sample = first.position
        return OpenPass(first, self.reader.read(Position(epoch, sample + len(first.samples)), share))

    def replay(self, saved: SavedStream, start: Position, share: Share) -> OpenPass:
        """Open an epoch at `start` by reading it again from its beginning."""
        has_state = saved.state or self.states.hugging_face_streams
        reason = "a state_dict that loses its place" if has_state else "no state_dict"
        log.info(f"{self.reader.name} has {reason}: replaying {start.sample} samples of epoch {start.epoch}")
        self.digest_after_seek = None
        opened = self.restart(saved.epoch_start, start, share)
        if not opened.first and self.states.stateful_streams:
            # A state from the end of a pass may first give the empty rest of that pass.
            opened = self.open(start, share, replay=True)
        return opened


def continues_as_saved(opened: OpenPass, saved: SavedStream) -> bool:
    """Return whether a reopened pass starts with the samples that came next when the checkpoint was taken."""
    if not saved.ahead:
        return True
    digests = sample_digests(opened.first)
    # The batch size may have changed, and with it the number of digests.
    return bool(digests) and saved.ahead[: len(digests)] == digests[: len(saved.ahead)]
