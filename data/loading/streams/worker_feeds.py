"""The feeds for a stream that workers read: whole in one worker, or split among several."""

import ctypes
import logging
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, count, pairwise, repeat
from typing import Any, NamedTuple

import torch

from concern.errors import InputError
from concern.seeding import seed_globals
from data.loading.feeds import Batch, Feed, Peers, batch_at
from data.loading.fetcher import one_thread
from data.loading.hugging_face import is_from_transformers
from data.loading.sampler import Position, Share
from data.loading.streams.feed import StreamFeed
from data.loading.streams.reader import StreamReader
from data.loading.streams.split import LAYOUT, Split
from data.loading.streams.worker import Piece, StreamPart, StreamWorker
from data.loading.watch import Watch

log = logging.getLogger("labrig")


class WorkerFeed(Feed):
    """Reads the whole stream in one worker. Batches and checkpoints are those of the main process."""

    def __init__(self, reader: StreamReader, start_method: str, pin: bool) -> None:
        self.reader, self.start_method, self.pin = reader, start_method, pin
        self.in_process = StreamFeed(reader)
        self.samples = self.in_process.samples
        self.workers: list[StreamWorker] = []
        self.watch: Watch | None = None
        self.changed: list[str] = []
        self.state: Any = None

    def batches_left(self, sample: int = 0) -> int | None:
        return self.in_process.batches_left(sample)

    def streams(self) -> list[Any]:
        return [self.reader.dataset]

    def first_batch(self) -> Batch:
        return self.in_process.first_batch()

    def first_epoch(self) -> Generator[Batch, None, None]:
        if any(isinstance(one, StreamFeed) for one in self.training_feeds()):
            self.in_process.training = self.training  # which checks that the two do not share a place
            yield from self.in_process.first_epoch()
            return
        with closing(self):
            worker = self.start(StreamPart(self.reader, Position(), None))
            yield from (piece.batch for piece in self.received(worker.next_epoch()))

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        for epoch in count(start.epoch):
            if self.needs_new_workers():
                self.start(StreamPart(self.reader, max(start, Position(epoch)), self.state, share))
            for piece in self.received(self.workers[0].next_epoch()):
                self.refuse_changes()
                self.state = piece.state
                yield piece.batch

    def start(self, part: StreamPart) -> StreamWorker:
        self.watch = self.new_watch()
        self.workers.append(StreamWorker(part, self.start_method, self.pin))
        return self.workers[-1]

    def received(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """`loading_feed` knows a wait for a worker by this frame."""
        yield from pieces

    def new_watch(self) -> Watch:
        """A collator of transformers may hold the model, of which it uses no weight."""
        collate = self.reader.collate
        return Watch(self.reader.dataset, None if is_from_transformers(collate) else collate)

    def note_changes(self) -> None:
        """Not of a tokenizer's notes on its own calls, or of memory that the workers share."""
        changes = self.watch.changes() if self.watch else []
        self.changed += [one.path for one in changes if not ("tokenizer" in one.path or is_shared(one.owner))]

    def needs_new_workers(self) -> bool:
        """Before an epoch, new workers can take up a change, unless loading their state might undo it."""
        self.note_changes()
        if self.changed and not self.in_process.states.keepers:
            self.changed.clear()
            self.close()
        return not self.workers

    def refuse_changes(self) -> None:
        """The workers have read ahead, and cannot go back."""
        self.note_changes()
        if self.changed:
            raise InputError(
                f"{self.changed[0]} changed during the run, but workers read a copy of the stream; make the "
                "change in its `set_epoch`, or start a run with `num_workers: 0` and `split_stream: false`"
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.note_changes()
        try:
            yield
        finally:
            self.watch = self.watch and self.new_watch()

    def bookmark(self) -> Any:
        return self.state

    def state_at(self, bookmark: Any) -> Any:
        return self.in_process.state_at(None) if bookmark is None else bookmark

    def load_state_dict(self, state: Any) -> None:
        self.state = state

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()


class Place(NamedTuple):
    """Where one process is in a split stream."""

    parts: tuple[tuple[Position, Any], ...]  # the position and the state of each
    turn: int = 0  # the part that gives the next batch
    leftovers_used: int = 0
    between_epochs: bool = False


class SplitFeed(WorkerFeed):
    """Each worker reads a part, and a process takes its share of a batch from its workers in turn.

    The samples that are left over in all parts make an epoch's last batches.
    """

    def __init__(
        self, reader: StreamReader, start_method: str, pin: bool, split: Split, peers: Peers
    ) -> None:
        super().__init__(reader, start_method, pin)
        self.split, self.peers = split, peers
        self.place: Place | None = None
        self.has_exact_length = split.processes == 1  # or else uneven parts make smaller batches
        if split.by_rank:  # its `len` may be of one process's part, or of all
            self.samples = self.in_process.samples = None

    def start_part(self, worker: int, batch_size: int, start: Position, state: Any) -> StreamWorker:
        (seed, use), rank = self.reader.seeds, self.peers.share.rank
        seeds = seed, f"{use}, worker {worker} of process {rank}"
        reader = replace(self.reader, batch_size=batch_size, drop_last=False, seeds=seeds, is_part=True)
        return self.start(StreamPart(reader, start, state, part=self.split.part(worker, rank)))

    def first_epoch(self) -> Generator[Batch, None, None]:
        size = self.reader.batch_size
        with closing(self):
            parts = [self.start_part(one, size, Position(), None) for one in range(self.split.workers)]
            for _, piece in in_turns(
                {one: self.received(part.next_epoch()) for one, part in enumerate(parts)}, 0
            ):
                if not (piece.leftover and self.reader.drop_last):
                    yield piece.batch

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        with closing(self.first_epoch()) as batches:
            for batch in chain(batches, repeat(None)):
                if not any(self.peers.all_gather(batch is not None)):
                    return
                yield batch

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        self.place = self.place or Place(((Position(start.epoch), None),) * self.split.workers)
        size = max(len(share.of(self.reader.batch_size)), 1)
        for epoch in count(start.epoch):
            if self.needs_new_workers():
                for worker, (position, state) in enumerate(self.place.parts):
                    self.start_part(worker, size, position, state)
            batches = self.epoch(max(start, Position(epoch)), self.place, share)
            for (batch, place), following in pairwise(batches):
                self.refuse_changes()
                if following[0] is None:
                    batch, place = batch._replace(after=Position(epoch + 1)), following[1]
                self.place = place
                yield batch

    def epoch(self, start: Position, place: Place, share: Share) -> Iterator[tuple[Any, Place]]:
        """Each batch with the place after it, and lastly None with the place after the epoch."""
        (epoch, sample), parts = start, list(place.parts)
        place = place._replace(between_epochs=False)
        unfinished = [one for one, (position, _) in enumerate(parts) if position.epoch == epoch]
        passes = {one: self.received(self.workers[one].next_epoch()) for one in unfinished}
        short: dict[int, Piece] = {}
        full = self.full_batches(in_turns(passes, place.turn), short)
        while True:
            worker, own = next(full, (0, None))
            sizes = self.peers.all_gather(len(own.batch.samples) if own else 0)
            if not any(sizes):
                break
            content = own.batch.content if own else None
            if not all(sizes):  # a process whose parts have ended must still take the step, with no weight
                content = self.peers.all_gather(content)[share.rank if own else sizes.index(max(sizes))]
            if own:
                parts[worker] = own.batch.after, own.state
                place = place._replace(parts=tuple(parts), turn=worker + 1)
            first, after = sample + sum(sizes[: share.rank]), Position(epoch, sample + sum(sizes))
            batch = Batch(content, range(first, first + sizes[share.rank]), sum(sizes), epoch, after)
            yield batch, place
            sample = after.sample

        own_leftovers = [one for worker in sorted(short) for one in short[worker].leftover]
        leftovers = list(chain.from_iterable(self.peers.all_gather(own_leftovers)))
        for used in range(place.leftovers_used, len(leftovers), self.reader.batch_size):
            samples = leftovers[used : used + self.reader.batch_size]
            if len(samples) == self.reader.batch_size or not self.reader.drop_last:
                batch = self.collated(samples, Position(epoch, sample), share)
                yield batch, place._replace(leftovers_used=used + len(samples))
                sample += len(samples)
        if not sample:
            raise InputError(f"{self.reader.name} gave no batch of {self.reader.batch_size} in epoch {epoch}")
        states = [short[one].state if one in short else state for one, (_, state) in enumerate(parts)]
        yield None, Place(tuple((Position(epoch + 1), state) for state in states), between_epochs=True)

    def full_batches(
        self, pieces: Iterator[tuple[int, Piece]], short: dict[int, Piece]
    ) -> Iterator[tuple[int, Piece]]:
        """The others go into `short`. A part's place stays before its own, so a resume reads that again."""
        beginnings = []
        for worker, piece in pieces:
            if piece.digests and not piece.batch.epoch:
                if piece.digests in beginnings:
                    log.warning(
                        f"two workers begin {self.reader.name} with the same samples; unless each takes a "
                        "part of its own, by the `id` of `get_worker_info()`, set `split_stream: false`"
                    )
                beginnings.append(piece.digests)
            if piece.leftover:
                short[worker] = piece
            else:
                yield worker, piece

    def collated(self, samples: list[Any], position: Position, share: Share) -> Batch:
        seed_globals(*self.reader.seeds, "leftovers", *position, share.rank)
        with self.paused(), one_thread():
            content = self.reader.collate_share(samples, position.sample, share)
        return batch_at(
            position, content, range(position.sample, position.sample + len(samples)), False, share
        )

    def bookmark(self) -> Place | None:
        return self.place

    def state_at(self, bookmark: Place | None) -> Any:
        """Every process must call this."""
        if bookmark is None:
            return self.in_process.state_at(None)
        parts = [(*position, state) for position, state in bookmark.parts]
        places = self.peers.all_gather((parts, bookmark.turn, bookmark.leftovers_used))
        return {
            LAYOUT: {"split": tuple(self.split), "places": places, "between_epochs": bookmark.between_epochs}
        }

    def load_state_dict(self, state: Any) -> None:
        stored = state.get(LAYOUT) if isinstance(state, dict) else None
        if stored and stored["split"] == self.split:
            parts, turn, used = stored["places"][self.peers.share.rank]
            places = tuple((Position(epoch, sample), part) for epoch, sample, part in parts)
            self.place = Place(places, turn, used, stored["between_epochs"])


def is_shared(value: Any) -> bool:
    return (
        value.is_shared() if torch.is_tensor(value) else isinstance(value, ctypes._SimpleCData | ctypes.Array)
    )


def in_turns(passes: dict[int, Iterator[Piece]], first: int) -> Iterator[tuple[int, Piece]]:
    """One piece from each worker that has any left, round after round, starting at the worker `first`."""
    workers = sorted(passes, key=lambda worker: (worker < first, worker))
    while workers:
        for worker in list(workers):
            if piece := next(passes[worker], None):
                yield worker, piece
            else:
                workers.remove(worker)
