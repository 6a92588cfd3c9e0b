"""The feed for a stream that one worker reads whole."""

import ctypes
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

import torch

from concern.errors import InputError
from data.loading.changes.snapshot import DatasetSnapshot
from data.loading.feeds import Batch, DatasetFeed, Feed
from data.loading.sampler import Position, Share
from data.loading.streams.feed import SampleCheck, StreamFeed
from data.loading.streams.reader import StreamReader
from data.loading.streams.worker import StreamPart, StreamWorker, WorkerBatch


class WorkerFeed(DatasetFeed):
    """Reads the whole stream in one worker, with the same batches and checkpoints as a StreamFeed.

    Args:
        training: For a validation feed, the feed that its passes interrupt.
        check_samples: Is shown the first samples of each pass.
        stops_if_asked: Raise AskedForWorkerInfo if the stream calls `get_worker_info` for its first batch.
    """

    def __init__(
        self,
        reader: StreamReader,
        start_method: str,
        pin: bool,
        training: Feed | None = None,
        check_samples: SampleCheck | None = None,
        stops_if_asked: bool = False,
    ) -> None:
        self.reader = reader
        self.start_method = start_method
        self.pin = pin
        self.training = training
        self.check_samples = check_samples
        self.stops_if_asked = stops_if_asked
        self.in_process = StreamFeed(reader, training, check_samples)
        self.samples = self.in_process.samples
        self.streams = [reader.dataset]
        self.workers: list[StreamWorker] = []
        self.copied_stream: DatasetSnapshot | None = None  # the stream as it was when the workers copied it
        self.changed_paths: list[str] = []
        self.state: Any = None

    def batches_left(self, sample: int = 0) -> int | None:
        return None if self.samples is None else self.in_process.batches_left(sample)

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        for epoch in count(start.epoch):
            if self.needs_new_workers():
                position = max(start, Position(epoch))
                self.start_worker(
                    StreamPart(self.reader, position, self.state, share, None, self.stops_if_asked)
                )
                self.stops_if_asked = False
            for answer in self.next_epoch_of(self.workers[0]):
                self.refuse_changes()
                self.state = answer.state
                yield answer.batch

    def first_epoch(self) -> Generator[Batch, None, None]:
        training_feeds = self.training.dataset_feeds() if self.training else []
        if any(isinstance(feed, StreamFeed) for feed in training_feeds):
            # Only a reading in this process can check that the two streams do not share a position.
            with closing(self.in_process.first_epoch()) as batches:
                yield from self.while_loading(batches)
            return
        with closing(self):
            worker = self.start_worker(StreamPart(self.reader, Position(), None))
            for answer in self.next_epoch_of(worker):
                yield answer.batch

    def first_batch(self) -> Batch:
        return self.in_process.first_batch()

    def start_worker(self, part: StreamPart) -> StreamWorker:
        """Return a new worker for this part of the stream. It is ended when the feed is closed."""
        self.copied_stream = self.snapshot_of_stream()
        self.workers.append(StreamWorker(part, self.start_method, self.pin))
        return self.workers[-1]

    def next_epoch_of(self, worker: StreamWorker) -> Iterator[WorkerBatch]:
        """Yield a worker's batches of its next epoch, after showing the first to `check_samples`."""
        for answer in self.while_loading(worker.next_epoch()):
            if self.check_samples and answer.digests:
                self.check_samples(answer.digests)
            yield answer

    def snapshot_of_stream(self) -> DatasetSnapshot:
        return DatasetSnapshot(self.reader.dataset, self.reader.collate)

    def note_changes(self) -> None:
        """Add what has changed in the stream to `changed_paths`, unless the workers share that memory."""
        changes = self.copied_stream.changes() if self.copied_stream else []
        for change in changes:
            if change.kind == "global" and self.start_method != "fork":
                raise InputError(
                    f"{change.path} changed, but only forked workers see a class's or a module's variable; "
                    "keep it in the stream itself, or start a run with `num_workers: 0` and "
                    "`split_stream: false`"
                )
            if not is_shared_memory(change.owner):
                self.changed_paths.append(change.path)

    def needs_new_workers(self) -> bool:
        """Return whether workers must be started for the next epoch, and end any whose stream is out of date.

        New workers cannot take up a change to a stream that has a state, since loading it might undo the
        change.
        """
        self.note_changes()
        if self.changed_paths and not self.in_process.states.stateful_streams:
            self.changed_paths.clear()
            self.close()
        return not self.workers

    def refuse_changes(self) -> None:
        """Raise an InputError if the stream changed within an epoch, as the workers have read ahead."""
        self.note_changes()
        if self.changed_paths:
            raise InputError(
                f"{self.changed_paths[0]} changed during the run, but workers read a copy of the stream; "
                "make the change in its `set_epoch`, or start a run with `num_workers: 0` and "
                "`split_stream: false`"
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Overlook what the block changes in the stream, since the workers' copies should not follow it."""
        self.note_changes()
        try:
            yield
        finally:
            if self.copied_stream:
                self.copied_stream = self.snapshot_of_stream()

    def snapshot(self) -> Any:
        return self.state

    def state_at(self, snapshot: Any) -> Any:
        return self.in_process.state_at(None) if snapshot is None else snapshot

    def load_state_dict(self, state: Any) -> None:
        self.state = state

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()


def is_shared_memory(value: Any) -> bool:
    """Return whether a value is a shared tensor, or the ctypes object of a `multiprocessing.Value` or
    `Array`.
    """
    if torch.is_tensor(value):
        return value.is_shared()
    return isinstance(value, ctypes._SimpleCData | ctypes.Array)
