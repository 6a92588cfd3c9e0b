"""Reading a stream, or a part of one, in a worker."""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from sys import maxsize
from typing import Any, NamedTuple

import torch

from concern.errors import InputError
from data.loading.feeds import Batch
from data.loading.fetcher import reduce_with_users_files
from data.loading.hugging_face import unshare_epochs
from data.loading.sampler import Position, Share
from data.loading.streams.feed import StreamFeed, as_batch
from data.loading.streams.reader import StreamReader, thorough_digests
from data.loading.streams.worker_info import AskedForWorkerInfo, set_worker_info, stop_at_worker_info
from data.loading.worker_processes import WorkerLoader
from data.loading.workers import CLOSING_SECONDS, STUCK_SECONDS

log = logging.getLogger("labrig")

# A worker stores fewer digests than the main process, because it must take them for every batch.
COMPARED_SAMPLES = 8


class WorkerBatch(NamedTuple):
    """A batch from a worker, with the facts about it that the main process cannot see."""

    batch: Batch
    state: Any  # the stream's after this batch, in the form that a checkpoint holds
    leftover: list[Any]  # the samples themselves, if a part ended with too few for a full batch
    digests: list[int]  # of the first samples, if this is the worker's first batch of an epoch


@dataclass
class StreamPart(torch.utils.data.IterableDataset[Any]):
    """The dataset that torch's worker iterates over. Each pass over it reads the stream's next epoch."""

    reader: StreamReader
    start: Position
    state: Any  # to resume from, or None
    share: Share = Share()
    part: tuple[int, int] | None = None  # the part's number and the count of parts; None for the whole stream
    stops_if_asked: bool = False  # whether to raise AskedForWorkerInfo if the stream calls `get_worker_info`
    feed: StreamFeed | None = None  # The worker makes this on its first pass.

    def __iter__(self) -> Iterator[tuple[Any, bytes]]:
        """Yield each batch's content, and the rest of its WorkerBatch pickled with the worker's messages.

        The rest is pickled here because torch's pinning would turn its tuples into lists.
        """
        handler = BufferingHandler(maxsize)
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        try:
            for answer in self.next_epoch():
                messages = [(record.levelno, record.getMessage()) for record in handler.buffer]
                handler.flush()
                without_content = answer._replace(batch=answer.batch._replace(content=None))
                yield answer.batch.content, pickle.dumps((without_content, messages))
        except (InputError, AskedForWorkerInfo) as error:
            yield error, b""  # If it were raised, torch would add a traceback to its message.

    def next_epoch(self) -> Iterator[WorkerBatch]:
        """Yield the batches of the stream's next epoch, each with the state that resumes after it."""
        feed = self.feed = self.feed or self.open()
        start, self.start = self.start, Position(self.start.epoch + 1)
        for batch, is_last in feed.read_epoch(start, self.share, feed.open_for_training):
            is_leftover = self.part and len(batch.samples) < self.reader.batch_size
            yield WorkerBatch(
                as_batch(batch, is_last, self.share),
                feed.state_at(feed.snapshot(), COMPARED_SAMPLES),
                batch.samples if is_leftover else [],
                thorough_digests(batch) if batch.position == start else [],
            )

    def open(self) -> StreamFeed:
        """Prepare this worker's copy of the stream, and return the feed that reads it."""
        unshare_epochs(self.reader.dataset)
        set_worker_info(self.reader, self.part)
        feed = StreamFeed(stop_at_worker_info(self.reader) if self.stops_if_asked else self.reader)
        if self.state is not None:
            feed.load_state_dict(self.state)
        return feed

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_users_files(self)


class StreamWorker:
    """The main process's handle on one worker, which stays alive between epochs but reads none ahead."""

    def __init__(self, part: StreamPart, start_method: str, pin: bool) -> None:
        self.is_waiting = False
        self.loader = WorkerLoader(part, 1, start_method, pin)

    def next_epoch(self) -> Iterator[WorkerBatch]:
        """Make the worker start on its next epoch at once, and return the batches as they come."""
        return self.receive(self.loader.start_pass())

    def receive(self, answers: Iterator[tuple[Any, bytes]]) -> Iterator[WorkerBatch]:
        """Put each of the worker's answers together again, log its messages, and raise its error."""
        self.is_waiting = True
        for content, pickled in answers:
            self.is_waiting = False
            if isinstance(content, InputError | AskedForWorkerInfo):
                raise content
            answer, messages = pickle.loads(pickled)
            for level, message in messages:
                log.log(level, message)
            yield answer._replace(batch=answer.batch._replace(content=content))
            self.is_waiting = True
        self.is_waiting = False

    def close(self) -> None:
        self.loader.stop(STUCK_SECONDS if self.is_waiting else CLOSING_SECONDS)
