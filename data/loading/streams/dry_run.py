"""Observing a stream by reading its first batch in a worker that is then thrown away.

The worker has a copy of the stream, so the one that is trained on stays as it is.
"""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from data.loading.contents import iterators_in
from data.loading.sampler import Position
from data.loading.streams.reader import StreamReader
from data.loading.streams.worker import StreamPart, StreamWorker
from data.loading.streams.worker_info import AskedForWorkerInfo

log = logging.getLogger("labrig")


@dataclass(frozen=True)
class DryRun:
    """Reads the start of one epoch, always with the same seeds, so that only the stream can differ."""

    reader: StreamReader
    start_method: str
    epoch: int

    def asks_for_worker_info(self, stream: Any) -> bool:
        """Return whether a stream, which may be an inner one, calls `get_worker_info` for its first batch."""
        try:
            self.read(stream, part=None, stops_if_asked=True)
        except AskedForWorkerInfo:
            return True
        return False

    def first_samples(self, part: tuple[int, int] | None) -> list[int] | None:
        """Return the digests of the first samples of a part, or of the whole stream. None means unknown."""
        return self.read(self.reader.dataset, part, stops_if_asked=False)

    def read(self, stream: Any, part: tuple[int, int] | None, stops_if_asked: bool) -> list[int] | None:
        """Return the digests of a stream's first batch, or None if a worker cannot read it."""
        if iterators_in(stream):  # A forked worker would move the position of an open file for all.
            return None
        reader = replace(
            self.reader,
            dataset=stream,
            collate=len,
            drop_last=False,
            max_samples=self.reader.batch_size,
            is_part=True,
        )
        dataset = StreamPart(reader, Position(self.epoch), None, part=part, stops_if_asked=stops_if_asked)
        try:
            with closing(StreamWorker(dataset, self.start_method, pin=False)) as worker:
                answer = next(worker.next_epoch(), None)
        except Exception as error:
            # The stream may work only in the main process. If it is broken, the real reading will say so.
            log.debug(f"a worker could not read {reader.name}: {error}")
            return None
        return answer.digests if answer else []
