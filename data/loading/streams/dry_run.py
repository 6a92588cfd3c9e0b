"""Observing a stream (iterable dataset) by reading its first batch in a throwaway worker.

The worker reads a copy, so the stream that is trained on stays as it is.
"""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from data.loading.contents import iterators_in
from data.loading.sampler import Position
from data.loading.streams.reader import COMPARED_SAMPLES, StreamReader
from data.loading.streams.worker import StreamPart, StreamWorker
from data.loading.streams.worker_count import WorkerCountObserver, WorkerCountUse
from data.loading.streams.worker_info import AskedForWorkerInfo
from data.loading.worker_processes import WorkerLoader
from data.loading.workers import STUCK_SECONDS

log = logging.getLogger("labrig")


@dataclass(frozen=True)
class DryRun:
    """Reads the first batch of an iterable dataset in a throwaway worker, to see how the dataset shards.

    The seeds are always the same, so any difference between two reads comes from the dataset itself.
    """

    reader: StreamReader
    start_method: str
    epoch: int
    hides_part: bool = False  # See `Split.hides_part`.

    def asks_for_worker_info(self, stream: Any) -> bool:
        """Return whether an iterable dataset calls `get_worker_info` while it produces its first batch.

        That suggests that it shards itself by worker. `stream` is the loader's dataset or one nested in it.
        """
        try:
            self.read(stream, part=None, detects_worker_info=True)
        except AskedForWorkerInfo:
            return True
        return False

    def first_samples(self, part: tuple[int, int] | None) -> list[int] | None:
        """Return checksums of the dataset's first samples, or None if a worker cannot read them.

        `part` is the `(id, num_workers)` for `get_worker_info` to report, or None to read the dataset whole.
        """
        digests = self.read(self.reader.dataset, part, detects_worker_info=False)
        if digests and len(set(digests)) == 1:  # Identical samples, such as silence, reveal nothing.
            longer_run = replace(self, reader=replace(self.reader, batch_size=COMPARED_SAMPLES))
            return longer_run.read(self.reader.dataset, part, detects_worker_info=False)
        return digests

    def use_of_worker_count(self, worker_id: int) -> WorkerCountUse:
        """Return what the dataset does with `num_workers` when it is started as worker `worker_id` of two.

        A dataset that computes with the number is stopped there, so it normally consumes no sample.
        """
        if iterators_in(self.reader.dataset):  # It cannot be observed, for the reason given in `read`.
            return WorkerCountUse(is_used=True, is_after_draws=False, digests=None)
        observer = WorkerCountObserver(self.reader, self.epoch, worker_id)
        loader = WorkerLoader(observer, 1, self.start_method, pin_memory=False)
        try:
            use: WorkerCountUse = next(loader.start_pass())
        finally:
            loader.stop(STUCK_SECONDS)
        return use

    def count_samples(self, limit: int) -> int | None:
        """Return how many samples the whole dataset gives, up to about `limit`, or None if it fails."""
        answers = self.read_batches(self.reader.dataset, limit, part=None, detects_worker_info=False)
        return None if answers is None else sum(size for size, _ in answers)

    def read(self, stream: Any, part: tuple[int, int] | None, detects_worker_info: bool) -> list[int] | None:
        """Read an iterable dataset's first batch in a throwaway worker, and return its samples' checksums.

        Return None if the dataset cannot be read in a worker.

        Args:
            part: The `(id, num_workers)` for `get_worker_info` to report, or None to read the dataset whole.
            detects_worker_info: Raise AskedForWorkerInfo if the dataset calls `get_worker_info`.
        """
        answers = self.read_batches(stream, self.reader.batch_size, part, detects_worker_info)
        return None if answers is None else [digest for _, digests in answers for digest in digests]

    def read_batches(
        self, stream: Any, samples: int, part: tuple[int, int] | None, detects_worker_info: bool
    ) -> list[tuple[int, list[int]]] | None:
        """Read `samples` samples as `read` does, and return each batch's size and checksums, or None."""
        if iterators_in(stream):  # A forked worker would move an open file's offset for its parent too.
            return None
        reader = replace(
            self.reader,
            dataset=stream,
            collate=len,  # Only the samples are compared, so the real collate function is skipped.
            drop_last=False,
            max_samples=samples,
            is_part=True,
        )
        dataset = StreamPart(
            reader,
            Position(self.epoch),
            None,
            part=part,
            detects_worker_info=detects_worker_info,
            hides_part=self.hides_part,
        )
        try:
            with closing(StreamWorker(dataset, self.start_method, pin=False)) as worker:
                return [(answer.batch.total, answer.digests) for answer in worker.next_epoch()]
        except Exception as error:
            # The stream may work only in the main process. If it is broken, the real reading will say so.
            log.debug(f"a worker could not read {reader.name}: {error}")
            return None
