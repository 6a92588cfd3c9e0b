"""Bringing an iterable dataset back to where a checkpoint left it, without taking its state on trust."""

import copy
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from data.loading.contents import contents, is_hugging_face_stream, iterators_in
from data.loading.digests import digest
from data.loading.fetcher import EpochSetter
from data.loading.sampler import Position, Share
from data.loading.streams.reader import Read, StreamReader
from data.loading.watch import Watch

log = logging.getLogger("labrig")

LAYOUT = "labrig.stream"  # a key that tells this layout from a dataset's bare state, which labrig once stored
COMPARED_SAMPLES = 64

Opened = tuple[Read | None, Iterator[Read]]  # a pass's first batch, and the rest


@dataclass
class SavedStream:
    """What a checkpoint holds of a stream. Each state is a list, as `StreamStates.take` gives it."""

    state: list[Any] | None  # after the last batch that was trained on
    epoch_start: list[Any] | None = None
    ahead: list[int] | None = None  # the digests of the samples that come next, within the epoch
    ahead_size: int = 0  # how many had been read
    latest: list[Any] | None = None  # after those samples, and with any change that a hook made since
    drifts_from: int | None = None  # see StreamOpener
    is_bare: bool = False

    @staticmethod
    def from_checkpoint(stored: Any) -> "SavedStream":
        if isinstance(stored, dict) and LAYOUT in stored:
            return SavedStream(**stored[LAYOUT])
        if isinstance(stored, dict) and any(str(key).startswith("labrig.") for key in stored):
            return SavedStream(None)  # of another kind of feed
        return SavedStream(None if stored is None else [stored], is_bare=True)

    def for_checkpoint(self) -> dict[str, Any]:
        return {LAYOUT: vars(self)}


def sample_digests(read: Read | None, most: int = COMPARED_SAMPLES) -> list[int]:
    return [digest(sample) for sample in read.samples[:most]] if read else []


def keeps_place(value: Any) -> bool:
    """Hugging Face's state leaves out the shuffle buffer, so it cannot say where a stream is."""
    is_stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return is_stateful and not is_hugging_face_stream(value)


class StreamStates:
    """The `state_dict` of a stream, or else of the streams inside it."""

    def __init__(self, dataset: Any) -> None:
        streams: list[Any] = [one for _, one in contents(dataset) if isinstance(one, Iterable)]
        # The class is asked, as a dict whose keys are attributes may claim to have any.
        inner = [one for one in streams if hasattr(type(one), "state_dict") and keeps_place(one)]
        inner = [one for one in inner if not isinstance(one, nn.Module)]
        self.hugging_face = list(filter(is_hugging_face_stream, streams))
        self.is_own = keeps_place(dataset)
        self.keepers = [dataset] if self.is_own else inner
        self.can_seek = self.is_own and not self.hugging_face
        self.as_built = self.take()

    def take(self) -> list[Any]:
        return [copy.deepcopy(keeper.state_dict()) for keeper in self.keepers]

    def load(self, states: list[Any] | None) -> None:
        if states and len(states) == len(self.keepers):
            for keeper, state in zip(self.keepers, states, strict=True):
                keeper.load_state_dict(copy.deepcopy(state))

    def rewind(self, states: list[Any] | None) -> None:
        """Load a state from between two passes."""
        self.load(states)
        self.release()

    def release(self) -> None:
        """Hugging Face starts every later pass from a state that was loaded, until it gets an empty one."""
        for dataset in self.hugging_face:
            dataset.load_state_dict({})


class StreamOpener:
    """Starts each pass of a stream: at its beginning, or where a checkpoint says."""

    def __init__(self, reader: StreamReader, states: StreamStates, epochs: EpochSetter) -> None:
        self.reader, self.states, self.epochs = reader, states, epochs
        self.epoch_start: list[Any] | None = None
        self.after_seek: int | None = None  # the digest of the state, one batch after a checkpoint's
        # A stream without a state may change as it is read, as by shuffling a list in place. Then each pass
        # depends on those before it, from this epoch on.
        self.drifts_from: int | None = None
        self.watched: tuple[int, Watch] | None = None  # the first epoch read, and the stream at its start
        self.has_watched = bool(states.keepers)

    def open(self, start: Position, share: Share, replay: bool = False) -> Opened:
        batches = self.reader.read(start, share, replay)
        return next(batches, None), batches

    def next_epoch(self, start: Position, share: Share) -> Opened:
        self.epoch_start = self.states.take()
        self.epochs.set(start.epoch)
        self.watch_for_drift(start.epoch)
        return self.begin(start, share)

    def watch_for_drift(self, epoch: int) -> None:
        if not self.has_watched and self.drifts_from is None:
            self.watched, self.has_watched = (epoch, Watch(self.reader.dataset, thorough=True)), True

    def end_epoch(self) -> None:
        if self.watched:
            (epoch, watch), self.watched = self.watched, None
            self.drifts_from = epoch if self.has_drifted(watch) else None

    def has_drifted(self, watch: Watch) -> bool:
        return bool(watch.changes() or watch.changes_in_large_parts() or iterators_in(self.reader.dataset))

    def replay_epochs(self, first: int, end: int) -> None:
        for epoch in range(first, end):
            log.info(
                f"{self.reader.name} changes as it is read, and has no state_dict: replaying epoch {epoch}"
            )
            self.epochs.set(epoch)
            watch = Watch(self.reader.dataset, thorough=True)
            self.open(Position(epoch, sys.maxsize), Share(), replay=True)
            if not self.has_drifted(watch):  # as once a cache is full
                return

    def begin(self, start: Position, share: Share) -> Opened:
        """Open an epoch, for which `set_epoch` has been called."""
        opened = self.open(start, share)
        if not opened[0] and self.states.keepers:
            # A state from the end of a pass may first give the empty rest of that pass.
            opened = self.open(start, share)
        after_seek, self.after_seek = self.after_seek, None
        is_stuck = not opened[0]
        if opened[0] and after_seek is not None and after_seek == digest(self.states.take()):
            self.open(start, share)  # a stream that is there by chance moves on, or starts afresh
            is_stuck = after_seek == digest(self.states.take())
            if not is_stuck:
                opened = self.restart(self.epoch_start, start, share)
        if is_stuck and self.states.keepers:  # each pass starts from the state that was last loaded
            self.epoch_start = self.states.as_built
            opened = self.restart(self.epoch_start, start, share)
        return opened

    def restart(self, state: list[Any] | None, start: Position, share: Share) -> Opened:
        self.states.rewind(state)
        self.epochs.set(start.epoch)
        self.watch_for_drift(start.epoch)
        return self.open(start, share, replay=True)

    def resume(self, saved: SavedStream, start: Position, share: Share) -> Opened:
        """Open an epoch by the first way that gives the samples that came next before the stop."""
        self.states.release()
        self.epoch_start, self.drifts_from = saved.epoch_start, saved.drifts_from
        if saved.drifts_from is not None and not self.states.keepers:
            self.replay_epochs(saved.drifts_from, start.epoch)
        if not start.sample:
            return self.next_epoch(start, share)
        if saved.state and self.states.is_own and not saved.epoch_start:  # a bare state, with no way back
            ways = [self.seek]
        elif saved.state and self.states.can_seek:
            ways = [self.seek, self.replay]
        else:
            ways = [self.replay]
        for way in ways:
            opened = way(saved, start, share)
            found = sample_digests(opened[0])
            # The batch size may have changed, and with it the number of digests.
            if not saved.ahead or (found and saved.ahead[: len(found)] == found[: len(saved.ahead)]):
                return self.catch_up(saved, opened, share) if way == self.seek else opened
        log.warning(
            f"{self.reader.name} does not give the samples that came next before the stop, so this run "
            "differs from a straight one; unless its data was changed, keep all it needs in a `state_dict`"
        )
        return opened if len(ways) == 1 else self.seek(saved, start, share)

    def seek(self, saved: SavedStream, start: Position, share: Share) -> Opened:
        if not saved.is_bare:  # such an epoch began without `set_epoch`
            self.epochs.set(start.epoch)
        self.states.load(saved.state)
        opened = self.open(start, share)
        self.states.release()
        self.after_seek = digest(self.states.take())
        return opened

    def catch_up(self, saved: SavedStream, opened: Opened, share: Share) -> Opened:
        """Put back what a hook changed after the next batch had been read."""
        first = opened[0]
        if not (first and saved.latest and len(first.samples) == saved.ahead_size):
            return opened
        if digest(saved.latest) == self.after_seek:
            return opened
        self.states.load(saved.latest)
        epoch, sample = first.position
        return first, self.reader.read(Position(epoch, sample + len(first.samples)), share)

    def replay(self, saved: SavedStream, start: Position, share: Share) -> Opened:
        has_state = saved.state or self.states.hugging_face
        reason = "a state_dict that loses its place" if has_state else "no state_dict"
        log.info(f"{self.reader.name} has {reason}: replaying {start.sample} samples of epoch {start.epoch}")
        self.after_seek = None
        if saved.is_bare:
            return self.open(start, share, replay=True)
        opened = self.restart(saved.epoch_start, start, share)
        if not opened[0] and self.states.keepers:  # as in `begin`
            opened = self.open(start, share, replay=True)
        return opened
