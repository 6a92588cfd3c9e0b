"""Checking that the workers' shards (parts) of an iterable dataset do not repeat each other's samples."""

from collections.abc import Iterator
from itertools import chain, islice

from concern.errors import InputError
from data.loading.feeds import Peers
from data.loading.streams.excess import ExcessCheck
from data.loading.streams.reader import COMPARED_SAMPLES
from data.loading.streams.worker import WorkerBatch

# Each part is read ahead by at most this many batches, or else by about COMPARED_SAMPLES samples.
MAX_BATCHES_AHEAD = 16


class PartsOverlap(InputError):
    """Two workers gave the same samples. Before the first batch, a run can fall back to not sharding."""


class OverlapCheck:
    """Checks that the workers' shards of an iterable dataset do not begin with the same sample.

    All ranks must make the same calls, since the shards of all ranks are compared.

    Args:
        name: The dataset's name, for error messages.
        peers: The distributed process group.
    """

    compared_samples = 1

    def __init__(self, name: str, peers: Peers) -> None:
        """Prepare to check the workers' shards of the dataset `name`, across the process group `peers`."""
        self.name = name
        self.peers = peers
        self.has_compared_beginnings = False

    def start_epoch(
        self, worker_batches: Iterator[tuple[int, WorkerBatch]], worker_count: int
    ) -> Iterator[tuple[int, WorkerBatch]]:
        """Return an epoch's `(worker, batch)` pairs unchanged, unless two workers begin with equal samples.

        In that case raise PartsOverlap. Only the first epoch that is read is checked. `worker_count` is the
        number of this rank's workers, which take turns in `worker_batches`.
        """
        if self.has_compared_beginnings:
            return worker_batches
        self.has_compared_beginnings = True
        first_round = list(islice(worker_batches, worker_count))
        local_beginnings = [
            tuple(batch.digests[: self.compared_samples]) for _, batch in first_round if batch.digests
        ]
        beginnings = list(chain.from_iterable(self.peers.all_gather(local_beginnings)))
        if len(set(beginnings)) < len(beginnings):
            raise self.overlap_error("begin")
        return chain(first_round, worker_batches)

    def end_epoch(self) -> None:
        """Check for overlap once every worker's shard has been read to its end. This base class does not."""

    def overlap_error(self, verb: str) -> PartsOverlap:
        """Return the error for workers that "begin" or "end" with the same samples, as `verb` says."""
        return PartsOverlap(
            f"two workers {verb} {self.name} with the same samples. If each does take a part of its own, by "
            "the `id` of `get_worker_info()`, set `split_stream: by_worker`; otherwise start a run with "
            "`split_stream: false`"
        )


class FullOverlapCheck(OverlapCheck):
    """Checks that the workers' shards of an iterable dataset neither begin nor end with the same samples.

    It is used unless the user has declared that the dataset shards itself. A dataset may divide only some of
    its samples among the workers, and then append others undivided. Such shards begin differently, but end
    alike.

    Args:
        batch_size: The size of a worker's batches.
        must_be_endless: Whether the dataset was split on the assumption that it never ends.
        excess: Checks the rest of the shards.
    """

    compared_samples = COMPARED_SAMPLES

    def __init__(
        self, name: str, peers: Peers, batch_size: int, must_be_endless: bool, excess: ExcessCheck
    ) -> None:
        """Prepare to compare how the workers' shards of the iterable dataset `name` begin and end.

        `peers` is the process group, and `batch_size` is one worker's. With `must_be_endless`, it is an error
        for the dataset to end.
        """
        super().__init__(name, peers)
        self.batches_ahead = min(COMPARED_SAMPLES // batch_size + 1, MAX_BATCHES_AHEAD)
        self.must_be_endless = must_be_endless
        self.excess = excess
        self.endings: dict[int, list[int]] = {}  # the checksums of each finished worker's last samples
        self.has_compared_endings = False

    def start_epoch(
        self, worker_batches: Iterator[tuple[int, WorkerBatch]], worker_count: int
    ) -> Iterator[tuple[int, WorkerBatch]]:
        """Return an epoch's `(worker, batch)` pairs unchanged. Raise PartsOverlap if the shards overlap.

        The first epoch is read a little ahead, so that a short dataset's endings are compared before any
        batch is trained on. `worker_count` is the number of this rank's workers.
        """
        self.endings = {}
        worker_batches = self.recording_endings(worker_batches)
        if not self.excess.is_done:
            worker_batches = self.excess.recording(worker_batches)
        if self.has_compared_beginnings:
            return worker_batches
        worker_batches = super().start_epoch(worker_batches, worker_count)
        wanted = worker_count * self.batches_ahead
        batches_ahead = list(islice(worker_batches, wanted))
        has_ended = len(batches_ahead) < wanted or len(self.endings) == worker_count
        if all(self.peers.all_gather(has_ended)):
            self.end_epoch()
        return chain(batches_ahead, worker_batches)

    def recording_endings(
        self, worker_batches: Iterator[tuple[int, WorkerBatch]]
    ) -> Iterator[tuple[int, WorkerBatch]]:
        """Pass on `(worker, batch)` pairs, and note in `endings` how each worker's last batch ends."""
        for worker, worker_batch in worker_batches:
            if worker_batch.last_digests:
                self.endings[worker] = worker_batch.last_digests
            yield worker, worker_batch

    def end_epoch(self) -> None:
        """Raise an InputError if all workers' shards end alike, exceed the whole, or were assumed endless.

        The endings are compared in one epoch only, since sooner or later they could be equal by chance.
        """
        if self.must_be_endless:
            raise undivided_stream_error(self.name)
        if self.has_compared_endings:
            return
        endings = list(chain.from_iterable(self.peers.all_gather(list(self.endings.values()))))
        if len(endings) < 2:
            return
        self.has_compared_endings = True
        # If samples repeat even within a shard, as padding does, then equal endings mean nothing.
        are_samples_distinct = all(len(set(ending)) == len(ending) for ending in endings)
        last_samples = {ending[-1] for ending in endings}
        if are_samples_distinct and len(last_samples) == 1:
            raise self.overlap_error("end")
        if clause := self.excess.excess():
            raise PartsOverlap(
                f"{self.name} {clause}, so it repeats samples or limits each worker separately. If that is "
                "meant, set `split_stream: by_worker`; otherwise start a run with `split_stream: false`"
            )


def undivided_stream_error(name: str) -> InputError:
    """Return the error for a finite dataset that uses a worker's `id`, but not the number of workers.

    Each worker may go through all the data with a seed of its own, or each may have data of its own.
    """
    return InputError(
        f"{name} gives each worker other samples, but does not divide them by the number of workers. "
        "If every worker goes through the same data, with its own order or noise, set `split_stream: false` "
        "on the loader. If each worker has data of its own, set `split_stream: by_worker`"
    )
