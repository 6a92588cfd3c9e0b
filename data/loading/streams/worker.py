"""Reading a stream, or a part of one, in another process."""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from sys import maxsize
from typing import Any, NamedTuple

import torch

from concern.errors import InputError
from concern.seeding import derive_seed
from data.loading.feeds import Batch
from data.loading.fetcher import with_users_files
from data.loading.hugging_face import unshare_epochs
from data.loading.sampler import Position, Share
from data.loading.streams.feed import StreamFeed
from data.loading.streams.reader import StreamReader
from data.loading.streams.resume import sample_digests
from data.loading.workers import (
    CLOSING_SECONDS,
    PREFETCHED,
    STUCK_SECONDS,
    signals_held,
    start_worker,
    stop_workers,
    unchanged,
)

log = logging.getLogger("labrig")

COMPARED_SAMPLES = 8  # fewer than in the main process, as a worker must take the digests for every batch


class Piece(NamedTuple):
    """A worker's batch, with what the main process cannot see."""

    batch: Batch
    state: Any  # the stream's, after this batch
    leftover: list[Any]  # the samples themselves, if they are too few for a batch
    digests: list[int]  # of the first samples of an epoch


@dataclass
class StreamPart(torch.utils.data.IterableDataset[Any]):
    """The dataset that torch's worker sees. Each pass over it is the next epoch."""

    reader: StreamReader
    start: Position
    state: Any  # to resume from
    share: Share = Share()
    part: tuple[int, int] | None = None  # its number, and how many there are; None for the whole stream
    feed: StreamFeed | None = None

    def __iter__(self) -> Iterator[tuple[Any, bytes]]:
        """All but the content is pickled here, since torch's pinning would turn tuples into lists."""
        messages = BufferingHandler(maxsize)
        log.handlers, log.propagate = [messages], False
        log.setLevel(logging.INFO)
        try:
            for piece in self.next_epoch():
                told = [(one.levelno, one.getMessage()) for one in messages.buffer]
                messages.flush()
                rest = piece._replace(batch=piece.batch._replace(content=None))
                yield piece.batch.content, pickle.dumps((rest, told))
        except InputError as error:
            yield error, b""  # if it were raised, torch would add a traceback to its message

    def next_epoch(self) -> Iterator[Piece]:
        feed = self.feed = self.feed or self.open()
        start, self.start = self.start, Position(self.start.epoch + 1)
        for read, last in feed.epoch(start, self.share, feed.open_for_training):
            is_short = self.part and len(read.samples) < self.reader.batch_size
            yield Piece(
                feed.as_batch(read, last, self.share),
                feed.state_at(feed.bookmark(), COMPARED_SAMPLES),
                read.samples if is_short else [],
                [] if read.position.sample else sample_digests(read),
            )

    def open(self) -> StreamFeed:
        unshare_epochs(self.reader.dataset)
        self.tell_part()
        feed = StreamFeed(self.reader)
        if self.state is not None:
            feed.load_state_dict(self.state)
        return feed

    def tell_part(self) -> None:
        """Streams ask `get_worker_info`. torch's answer counts the workers of one loader in one process."""
        info, (number, parts) = torch.utils.data.get_worker_info(), self.part or (0, 1)
        seed = derive_seed(*self.reader.seeds) >> 1
        for name, value in {
            "id": number,
            "num_workers": parts,
            "seed": seed,
            "dataset": self.reader.dataset,
        }.items():
            object.__setattr__(info, name, value)
        if not self.part:  # Hugging Face would shuffle otherwise than in the main process
            torch.utils.data.get_worker_info = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return with_users_files(self)


class StreamWorker:
    """One process, which stays alive between epochs but reads none ahead."""

    def __init__(self, part: StreamPart, start_method: str, pin: bool) -> None:
        self.start_method, self.is_waiting = start_method, False
        self.loader = torch.utils.data.DataLoader(
            part,
            batch_size=None,
            collate_fn=unchanged,
            num_workers=1,
            prefetch_factor=PREFETCHED,
            persistent_workers=True,
            pin_memory=pin,
            worker_init_fn=start_worker,
            multiprocessing_context=start_method,
            generator=torch.Generator(),  # or torch would draw from the global one
        )

    def next_epoch(self) -> Iterator[Piece]:
        """The worker starts on it at once."""
        with signals_held(self.start_method):
            return self.receive(iter(self.loader))

    def receive(self, answers: Iterator[tuple[Any, bytes]]) -> Iterator[Piece]:
        self.is_waiting = True
        for content, rest in answers:
            self.is_waiting = False
            if isinstance(content, InputError):
                raise content
            piece, told = pickle.loads(rest)
            for level, message in told:
                log.log(level, message)
            yield piece._replace(batch=piece.batch._replace(content=content))
            self.is_waiting = True
        self.is_waiting = False

    def close(self) -> None:
        stop_workers(self.loader, STUCK_SECONDS if self.is_waiting else CLOSING_SECONDS)
