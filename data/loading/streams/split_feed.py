"""The feed for a stream that is split among several workers."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, count, pairwise, repeat
from typing import Any, NamedTuple

from concern.errors import InputError
from concern.seeding import seed_globals
from data.loading.feeds import Batch, EpochLength, Peers, batch_at
from data.loading.fetcher import one_thread
from data.loading.sampler import Position, Share
from data.loading.streams.reader import StreamReader
from data.loading.streams.split import Split
from data.loading.streams.state import SPLIT_KEY
from data.loading.streams.worker import StreamPart, StreamWorker, WorkerBatch
from data.loading.streams.worker_feed import WorkerFeed


class SplitSnapshot(NamedTuple):
    """Where one process is in a split stream."""

    parts: tuple[tuple[Position, Any], ...]  # the position and the state of each of its workers' parts
    next_worker: int = 0  # the worker that gives the next batch
    leftovers_used: int = 0  # how many of the samples that were left over have been trained on


class SplitFeed(WorkerFeed):
    """Each worker reads a part of the stream, and a process takes its batches from its workers in turn.

    The samples that are left over at the ends of all parts make an epoch's last batches.

    Args:
        is_trusted: Whether the parts are known to differ. Otherwise two that begin alike are refused.
    """

    def __init__(
        self, reader: StreamReader, start_method: str, pin: bool, split: Split, peers: Peers, is_trusted: bool
    ) -> None:
        super().__init__(reader, start_method, pin)
        self.split = split
        self.peers = peers
        self.must_compare_parts = not is_trusted
        self.latest_snapshot: SplitSnapshot | None = None
        if split.processes > 1:  # A process whose parts end early makes the remaining batches smaller.
            self.epoch_length = EpochLength.ESTIMATED
        if split.by_rank:  # The stream's `len` may be that of one process's part, or of all.
            self.samples = None

    def start_part(self, worker: int, batch_size: int, start: Position, state: Any) -> StreamWorker:
        """Return a new worker, which reads its part of the stream with seeds of its own."""
        seed, purpose = self.reader.seeds
        rank = self.peers.share.rank
        seeds = seed, f"{purpose}, worker {worker} of process {rank}"
        reader = replace(self.reader, batch_size=batch_size, drop_last=False, seeds=seeds, is_part=True)
        return self.start_worker(StreamPart(reader, start, state, part=self.split.part(worker, rank)))

    def answers_in_turn(self, workers: list[int], first: int) -> Iterator[tuple[int, WorkerBatch]]:
        """Start these workers on their next epoch, and return their batches in turn, from `first` on."""
        passes = {number: self.while_loading(self.workers[number].next_epoch()) for number in workers}
        return in_turn(passes, first)

    def first_epoch(self) -> Generator[Batch, None, None]:
        """Yield the whole batches of this process's parts."""
        with closing(self):
            workers = list(range(self.split.workers))
            for worker in workers:
                self.start_part(worker, self.reader.batch_size, Position(), None)
            for _, answer in self.answers_in_turn(workers, first=0):
                if not (answer.leftover and self.reader.drop_last):
                    yield answer.batch

    def first_epoch_sharded(self, share: Share) -> Generator[Batch | None, None, None]:
        """Yield the batches of this process's parts, and then None for as long as another process has any."""
        with closing(self.first_epoch()) as batches:
            for batch in chain(batches, repeat(None)):
                if not any(self.peers.all_gather(batch is not None)):
                    return
                yield batch

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        if self.latest_snapshot is None:
            self.latest_snapshot = SplitSnapshot(((Position(start.epoch), None),) * self.split.workers)
        local_batch_size = max(len(share.of(self.reader.batch_size)), 1)
        for epoch in count(start.epoch):
            if self.needs_new_workers():
                for worker, (position, state) in enumerate(self.latest_snapshot.parts):
                    self.start_part(worker, local_batch_size, position, state)
            batches = self.read_epoch(max(start, Position(epoch)), self.latest_snapshot, share)
            for (batch, snapshot), (next_batch, next_snapshot) in pairwise(batches):
                self.refuse_changes()
                if next_batch is None:
                    batch, snapshot = batch._replace(after=Position(epoch + 1)), next_snapshot
                self.latest_snapshot = snapshot
                yield batch

    def read_epoch(
        self, start: Position, snapshot: SplitSnapshot, share: Share
    ) -> Iterator[tuple[Any, SplitSnapshot]]:
        """Yield each batch of an epoch with the snapshot after it.

        The last item is None with the snapshot from which the next epoch starts.
        """
        epoch, sample = start
        parts = list(snapshot.parts)
        unfinished = [worker for worker, (position, _) in enumerate(parts) if position.epoch == epoch]
        answers = self.answers_in_turn(unfinished, snapshot.next_worker)
        if self.must_compare_parts:
            self.must_compare_parts = False
            answers = self.refusing_equal_parts(answers, len(unfinished))
        partial: dict[int, WorkerBatch] = {}
        full = full_batches(answers, partial)
        while True:
            worker, answer = next(full, (0, None))
            batch = self.join_with_other_processes(answer, Position(epoch, sample), share)
            if batch is None:
                break
            if answer:
                parts[worker] = answer.batch.after, answer.state
                snapshot = snapshot._replace(parts=tuple(parts), next_worker=worker + 1)
            yield batch, snapshot
            sample = batch.after.sample

        local_leftovers = [item for worker in sorted(partial) for item in partial[worker].leftover]
        leftovers = list(chain.from_iterable(self.peers.all_gather(local_leftovers)))
        for used in range(snapshot.leftovers_used, len(leftovers), self.reader.batch_size):
            samples = leftovers[used : used + self.reader.batch_size]
            if len(samples) == self.reader.batch_size or not self.reader.drop_last:
                batch = self.collate_leftovers(samples, Position(epoch, sample), share)
                yield batch, snapshot._replace(leftovers_used=used + len(samples))
                sample += len(samples)
        if not sample:
            raise InputError(f"{self.reader.name} gave no batch of {self.reader.batch_size} in epoch {epoch}")
        states = [
            partial[worker].state if worker in partial else state for worker, (_, state) in enumerate(parts)
        ]
        yield None, SplitSnapshot(tuple((Position(epoch + 1), state) for state in states))

    def join_with_other_processes(
        self, answer: WorkerBatch | None, position: Position, share: Share
    ) -> Batch | None:
        """Return this process's Batch of the next step, or None if no process has a full batch left.

        `answer` is None if this process's parts have ended. It must still take the step, so it gets a copy of
        another process's content, with no samples and therefore no weight in the gradient.
        """
        sizes = self.peers.all_gather(len(answer.batch.samples) if answer else 0)
        if not any(sizes):
            return None
        content = answer.batch.content if answer else None
        if not all(sizes):
            content = self.peers.all_gather(content)[share.rank if answer else sizes.index(max(sizes))]
        first = position.sample + sum(sizes[: share.rank])
        after = Position(position.epoch, position.sample + sum(sizes))
        return Batch(content, range(first, first + sizes[share.rank]), sum(sizes), position.epoch, after)

    def refusing_equal_parts(
        self, answers: Iterator[tuple[int, WorkerBatch]], workers: int
    ) -> Iterator[tuple[int, WorkerBatch]]:
        """Yield the answers, after raising an InputError if two workers of any process begin alike."""
        first_round = [pair for _, pair in zip(range(workers), answers, strict=False)]
        local_beginnings = [tuple(answer.digests) for _, answer in first_round if answer.digests]
        beginnings = list(chain.from_iterable(self.peers.all_gather(local_beginnings)))
        if len(set(beginnings)) < len(beginnings):
            raise InputError(
                f"two workers begin {self.reader.name} with the same samples. If each does take a part of "
                "its own, by the `id` of `get_worker_info()`, set `split_stream: by_worker`; otherwise start "
                "a run with `split_stream: false`"
            )
        yield from chain(first_round, answers)

    def collate_leftovers(self, samples: list[Any], position: Position, share: Share) -> Batch:
        """Return this process's share of a batch that is made of the samples left over from several parts."""
        seed_globals(*self.reader.seeds, "leftovers", *position, share.rank)
        with self.paused(), one_thread():
            content = self.reader.collate_share(samples, position.sample, share)
        positions = range(position.sample, position.sample + len(samples))
        return batch_at(position, content, positions, False, share)

    def snapshot(self) -> SplitSnapshot | None:
        return self.latest_snapshot

    def state_at(self, snapshot: SplitSnapshot) -> Any:
        """Return the positions and states of all parts in all processes. Every process must call this."""
        parts = [(*position, state) for position, state in snapshot.parts]
        places = self.peers.all_gather((parts, snapshot.next_worker, snapshot.leftovers_used))
        return {SPLIT_KEY: {"split": tuple(self.split), "places": places}}

    def load_state_dict(self, state: Any) -> None:
        stored_parts, next_worker, leftovers_used = state[SPLIT_KEY]["places"][self.peers.share.rank]
        parts = tuple((Position(epoch, sample), part_state) for epoch, sample, part_state in stored_parts)
        self.latest_snapshot = SplitSnapshot(parts, next_worker, leftovers_used)


def in_turn(passes: dict[int, Iterator[WorkerBatch]], first: int) -> Iterator[tuple[int, WorkerBatch]]:
    """Yield one batch from each worker that has any left, round after round, from the worker `first` on."""
    workers = sorted(passes, key=lambda worker: (worker < first, worker))
    while workers:
        for worker in list(workers):
            if answer := next(passes[worker], None):
                yield worker, answer
            else:
                workers.remove(worker)


def full_batches(
    answers: Iterator[tuple[int, WorkerBatch]], partial: dict[int, WorkerBatch]
) -> Iterator[tuple[int, WorkerBatch]]:
    """Yield the workers' full batches, and keep each worker's partial last batch in `partial`.

    A partial batch does not advance its worker's position, so a resume reads it again.
    """
    for worker, answer in answers:
        if answer.leftover:
            partial[worker] = answer
        else:
            yield worker, answer
