"""Reading a stream (iterable dataset), or a part of one, in a worker process."""

import logging
import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from sys import maxsize
from typing import Any, NamedTuple

import torch

from concern.digests import digest
from concern.errors import InputError
from data.loading.changes.sent_variables import SentVariables, assign_variables, pack_variables
from data.loading.feeds import Batch
from data.loading.fetcher import reduce_with_users_files
from data.loading.hugging_face import unshare_epochs
from data.loading.sampler import Position, Share
from data.loading.streams.feed import StreamFeed, as_batch
from data.loading.streams.reader import StreamReader, thorough_digests
from data.loading.streams.worker_info import (
    AskedForWorkerInfo,
    answer_hugging_face,
    detect_worker_info_calls,
    no_worker_info,
    set_worker_info,
)
from data.loading.worker_processes import WorkerLoader
from data.loading.workers import CLOSING_SECONDS, STUCK_SECONDS

log = logging.getLogger("labrig")

# A worker stores fewer digests than the main process, because it must take them for every batch.
COMPARED_SAMPLES = 8
# Up to this position it takes them of whole batches, so that `ExcessCheck` misses no repetition there.
FULLY_COMPARED_UNTIL = Position(0, 4096)


class WorkerBatch(NamedTuple):
    """A batch from a worker, with the facts about it that the main process cannot see."""

    batch: Batch
    state: Any  # the stream's state after this batch, in the form that a checkpoint stores
    leftover: list[Any]  # the samples themselves, if a part ended with too few for a full batch
    digests: list[int]  # checksums of the first samples, if this is the worker's first batch of an epoch
    last_digests: list[int]  # checksums of a part's last samples, if this is its last batch of an epoch


@dataclass
class StreamPart(torch.utils.data.IterableDataset[Any]):
    """Wraps an iterable dataset, or a part of it, for a torch worker. Each pass reads the next epoch."""

    reader: StreamReader
    start: Position
    state: Any  # the state to resume from, or None
    share: Share = Share()  # which rank's part of each batch to collate
    part: tuple[int, int] | None = None  # the worker's `(id, num_workers)`, or None for the whole stream
    detects_worker_info: bool = False  # whether `get_worker_info` raises AskedForWorkerInfo
    hides_part: bool = False  # whether Hugging Face's streams are kept from seeing `part`
    variables: SentVariables = field(default_factory=dict)  # for a worker that is not forked
    feed: StreamFeed | None = None  # The worker makes this on its first pass.

    def __iter__(self) -> Iterator[tuple[Any, bytes]]:
        """In the worker, yield `(collated data, pickled metadata)` for each batch of the next epoch.

        The metadata is the rest of the WorkerBatch and the worker's log messages. It is pickled here because
        torch's memory pinning would turn its tuples into lists. An InputError or AskedForWorkerInfo is
        yielded instead of the data, for the main process to raise.
        """
        handler = BufferingHandler(maxsize)
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        try:
            for worker_batch in self.next_epoch():
                messages = [(record.levelno, record.getMessage()) for record in handler.buffer]
                handler.flush()
                without_content = worker_batch._replace(batch=worker_batch.batch._replace(content=None))
                yield worker_batch.batch.content, pickle.dumps((without_content, messages))
        except (InputError, AskedForWorkerInfo) as error:
            yield error, b""  # If it were raised, torch would add a traceback to its message.

    def next_epoch(self) -> Iterator[WorkerBatch]:
        """Yield the batches of the dataset's next epoch, each with the state needed to resume after it."""
        feed = self.feed = self.feed or self.open()
        start, self.start = self.start, Position(self.start.epoch + 1)
        last_samples: deque[Any] = deque(maxlen=COMPARED_SAMPLES if self.part else 0)
        for batch, is_last in feed.read_epoch(start, self.share, feed.open_for_training):
            last_samples.extend(batch.samples)
            is_early = self.part and batch.position < FULLY_COMPARED_UNTIL
            is_leftover = self.part and len(batch.samples) < self.reader.batch_size
            yield WorkerBatch(
                as_batch(batch, is_last, self.share),
                feed.state_at(feed.snapshot(), self.reader.batch_size if is_early else COMPARED_SAMPLES),
                batch.samples if is_leftover else [],
                thorough_digests(batch) if batch.position == start else [],
                [digest(sample, thorough=True) for sample in last_samples] if is_last else [],
            )

    def open(self) -> StreamFeed:
        """Set up `get_worker_info` and any resumed state in this worker, and return a reader of batches."""
        assign_variables(self.variables, self.reader.dataset, self.reader.collate)
        unshare_epochs(self.reader.dataset)
        set_worker_info(self.reader, self.part)
        if self.hides_part:
            answer_hugging_face(no_worker_info)
        feed = StreamFeed(detect_worker_info_calls(self.reader) if self.detects_worker_info else self.reader)
        if self.state is not None:
            feed.load_state_dict(self.state)
        return feed

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_users_files(self)


class StreamWorker:
    """The main process's handle on one worker that reads an iterable dataset.

    The worker stays alive between epochs, but does not prefetch across the end of an epoch.
    """

    def __init__(self, part: StreamPart, start_method: str, pin: bool) -> None:
        """Set up one worker to read `part` of an iterable dataset. `pin` pins the batches' memory."""
        self.is_waiting = False
        if start_method != "fork":
            part = replace(part, variables=pack_variables(part.reader.dataset, part.reader.collate))
        self.loader = WorkerLoader(part, 1, start_method, pin)

    def next_epoch(self) -> Iterator[WorkerBatch]:
        """Make the worker start its next epoch immediately, and return an iterator over its batches."""
        return self.receive(self.loader.start_pass())

    def receive(self, pairs: Iterator[tuple[Any, bytes]]) -> Iterator[WorkerBatch]:
        """Rebuild a WorkerBatch from each `(collated data, pickled metadata)` pair that the worker sends.

        The worker's log messages are logged in this process. If it sent an error instead of data, that is
        raised.
        """
        self.is_waiting = True
        for content, pickled in pairs:
            self.is_waiting = False
            if isinstance(content, InputError | AskedForWorkerInfo):
                raise content
            worker_batch, messages = pickle.loads(pickled)
            for level, message in messages:
                log.log(level, message)
            yield worker_batch._replace(batch=worker_batch.batch._replace(content=content))
            self.is_waiting = True
        self.is_waiting = False

    def close(self) -> None:
        """End the worker, with a shorter grace period if it may be stuck loading a batch."""
        self.loader.stop(STUCK_SECONDS if self.is_waiting else CLOSING_SECONDS)
