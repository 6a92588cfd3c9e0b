"""Choosing the feed for a stream: in this process, whole in one worker, or split among several.

A stream is split only if the user says that it can be, or if it is seen to take a part of its samples.
"""

import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from concern.errors import InputError
from data.loading.contents import iterators_in
from data.loading.feeds import Batch, DatasetFeed, Feed, Peers, Resumed
from data.loading.sampler import Position, Share
from data.loading.streams.dry_run import DryRun
from data.loading.streams.feed import StreamFeed
from data.loading.streams.reader import StreamReader
from data.loading.streams.split import (
    NOT_SPLITTABLE,
    Split,
    SplitSetting,
    declared_limit,
    holds_hugging_face_stream,
    observed_limit,
    split_within,
    splits_by_rank,
)
from data.loading.streams.split_feed import SplitFeed
from data.loading.streams.state import SPLIT_KEY, UNREAD_KEY
from data.loading.streams.worker_feed import WorkerFeed
from data.loading.streams.worker_info import AskedForWorkerInfo

log = logging.getLogger("labrig")


@dataclass(frozen=True)
class StreamFeeds:
    """Makes the feeds for one loader's stream."""

    reader: StreamReader
    setting: SplitSetting
    workers: int
    start_method: str
    pin: bool
    peers: Peers

    @property
    def processes(self) -> int:
        return self.peers.share.size

    @cached_property
    def by_rank(self) -> bool:
        """Whether there are several processes, and the stream takes each one's part itself."""
        return self.processes > 1 and splits_by_rank(self.reader.dataset, self.setting)

    @property
    def is_declared_by_worker(self) -> bool:
        return self.setting in (True, "by_worker")

    @property
    def must_compare_processes(self) -> bool:
        """Whether there are several processes, and nothing says how the stream treats them."""
        return self.processes > 1 and not self.by_rank and self.setting in (None, True)

    @property
    def must_compare_workers(self) -> bool:
        """Whether a call of `get_worker_info` is the only sign that workers get different samples.

        A stream may make that call only to write a message, and then give the same samples to every worker.
        """
        return not (self.is_declared_by_worker or holds_hugging_face_stream(self.reader.dataset))

    def for_training(self, resumed: Resumed | None) -> Feed:
        """Return the training feed.

        The split decides the order of samples, so a resumed run keeps its own.
        """
        if resumed is None or UNREAD_KEY in (resumed.state or {}):
            return self.for_new_epoch()
        state = resumed.state or {}
        if SPLIT_KEY in state:
            return self.for_split_checkpoint(Split(*state[SPLIT_KEY]["split"]), resumed.position)
        if self.by_rank:
            return self.split_in_another_way(Split(1, resumed.processes, by_rank=False), resumed.position)
        if self.setting is not False and max(self.workers, 1) * self.processes > 1:
            log.info(f"this run began with {self.reader.name} unsplit, and keeps it so")
        return self.whole_feed(compares_processes=resumed.processes != self.processes)

    def for_validation(self, training: Feed | None) -> Feed:
        """Return a validation feed.

        It is split by worker only on request, so no score depends on the workers.
        """
        if self.is_declared_by_worker and (split := self.observe_split(epoch=0)):
            return self.split_feed(split)
        if self.by_rank:
            return self.split_feed(Split(1, self.processes, by_rank=True))
        if training and self.must_compare_processes:
            # The feed compares them too, but a run should not train up to its first validation to learn this.
            self.require_same_in_all_processes(DryRun(self.reader, self.start_method, 0).first_samples(None))
        return self.whole_feed(training=training)

    def for_new_epoch(self) -> Feed:
        """Return a training feed that starts at the beginning of an epoch, with no split to keep."""
        may_split = self.by_rank or self.setting is not False
        if may_split and max(self.workers, 1) * self.processes > 1:
            return UndecidedFeed(self)
        return self.whole_feed()

    def for_split_checkpoint(self, before: Split, position: Position) -> Feed:
        """Return the training feed for a checkpoint whose stream was split."""
        if before.processes != self.processes or (self.by_rank and not before.by_rank):
            return self.split_in_another_way(before, position)
        sharing_processes = 1 if before.by_rank else self.processes
        possible_workers = declared_limit(self.reader.dataset).parts / sharing_processes
        if before.workers != int(min(max(self.workers, 1), possible_workers)):
            log.warning(
                f"this run began with {self.reader.name} split for num_workers={before.workers}, and keeps "
                "that number, since another changes its order"
            )
        return self.split_feed(before)

    def split_in_another_way(self, before: Split, position: Position) -> Feed:
        """Return the training feed for a checkpoint whose split cannot be kept. That needs a new epoch."""
        if position.sample:
            raise InputError(
                f"the checkpoint is in the middle of an epoch of {self.reader.name}, which was split among "
                f"{before.processes * before.workers} workers in {before.processes} process(es), and cannot "
                f"be split in another way; resume the same stream with -g {before.processes}, or from the "
                "end of an epoch, or give the checkpoint as --weights"
            )
        log.warning(f"{self.reader.name} is split in another way from this epoch on, which changes its order")
        return self.for_new_epoch()

    def whole_feed(
        self, training: Feed | None = None, compares_processes: bool = True, stops_if_asked: bool = False
    ) -> DatasetFeed:
        """Return a feed in which each process reads the whole stream, in one worker if it has any."""
        check = (
            self.require_same_in_all_processes if compares_processes and self.must_compare_processes else None
        )
        if not self.workers:
            return StreamFeed(self.reader, training, check)
        if open_iterators := iterators_in(self.reader.dataset):
            log.warning(
                f"{next(iter(open_iterators.values()))} is open already, so it is read without workers"
            )
            return StreamFeed(self.reader, training, check)
        return WorkerFeed(self.reader, self.start_method, self.pin, training, check, stops_if_asked)

    def split_feed(self, split: Split) -> SplitFeed:
        is_trusted = split.by_rank or not self.must_compare_workers
        return SplitFeed(self.reader, self.start_method, self.pin, split, self.peers, is_trusted)

    def observe_split(self, epoch: int) -> Split | None:
        """Return how the stream can be split, as dry runs of an epoch show, or None if it cannot be."""
        if self.by_rank and (self.workers <= 1 or self.setting is False):
            return Split(1, self.processes, by_rank=True)
        dataset, dry_run = self.reader.dataset, DryRun(self.reader, self.start_method, epoch)
        if self.is_declared_by_worker:
            limit = declared_limit(dataset)
        else:
            limit = observed_limit(dataset, dry_run.asks_for_worker_info)
        limit = min(self.peers.all_gather(limit))

        if limit.parts == 1:
            if self.must_compare_processes:
                self.require_same_in_all_processes(dry_run.first_samples(None))
        elif self.must_compare_processes or self.must_compare_workers:
            first_part = dry_run.first_samples((0, 2))
            if self.must_compare_processes:
                self.require_same_in_all_processes(first_part)
            if self.must_compare_workers:
                are_alike = first_part is not None and first_part == dry_run.first_samples((1, 2))
                if any(self.peers.all_gather(are_alike)):
                    limit = NOT_SPLITTABLE
        return split_within(limit, self.reader.name, self.workers, self.processes, self.by_rank)

    def require_same_in_all_processes(self, digests: list[int] | None) -> None:
        """Raise an InputError if the processes read different samples from the stream, with the same seeds.

        labrig would give each process a share of samples that are already a part, and the rest would be lost.
        `digests` is None where a process could not read any, which settles nothing.
        """
        readings = {tuple(reading) for reading in self.peers.all_gather(digests) if reading is not None}
        if len(readings) > 1:
            raise InputError(
                f"{self.reader.name} gives each process other samples, and labrig cannot tell why. If it "
                "takes its process's part itself, set `split_stream: by_rank` on its loader. If it shuffles "
                "all its samples with a generator of its own, draw from the global generators instead, which "
                "labrig seeds. If any samples will do, as from an endless random stream, set `split_stream` "
                "to `by_worker` or `false`"
            )


class UndecidedFeed(Feed):
    """A training feed that finds out whether its stream can be split when the first batch is asked for.

    That is after the hooks have prepared the stream. From then on it passes every call to the chosen feed.
    """

    def __init__(self, feeds: StreamFeeds) -> None:
        self.feeds = feeds
        # In one process, the worker that would read the whole stream can itself watch for `get_worker_info`.
        # A stream that never asks then needs no dry run, which would use up samples that come only once.
        self.watches_real_reading = feeds.processes == 1 and feeds.must_compare_workers
        self.feed = feeds.whole_feed(stops_if_asked=self.watches_real_reading)
        self.samples = None if feeds.by_rank else self.feed.samples
        self.streams = self.feed.streams

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        if self.watches_real_reading:
            batches = self.feed.all_epochs(start, share, by_epoch)
            try:
                first = next(batches)
            except AskedForWorkerInfo:
                self.feed.close()
            else:
                yield from chain([first], batches)
                return
        with self.feed.loading():
            split = self.feeds.observe_split(start.epoch)
        if split:
            self.feed = self.feeds.split_feed(split)
        yield from self.feed.all_epochs(start, share, by_epoch)

    def batches_left(self, sample: int = 0) -> int | None:
        return None if self.samples is None else self.feed.batches_left(sample)

    def first_epoch(self) -> Generator[Batch, None, None]:
        return self.feed.first_epoch()

    def snapshot(self) -> Any:
        return self.feed.snapshot()

    def state_at(self, snapshot: Any) -> Any:
        if snapshot is None:
            # Storing the stream's state now shows early whether a checkpoint can hold it.
            return {UNREAD_KEY: StreamFeed(self.feeds.reader).state_at(None)}
        return self.feed.state_at(snapshot)

    def dataset_feeds(self) -> list[DatasetFeed]:
        return [self.feed]

    def close(self) -> None:
        self.feed.close()
