"""Checking that the workers' parts of a stream together give no more samples than the whole stream has."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from data.dataset_interface import length_if_known
from data.loading.feeds import Peers
from data.loading.streams.dry_run import DryRun
from data.loading.streams.split import holds_hugging_face_stream
from data.loading.streams.state import SavedStream
from data.loading.streams.worker import WorkerBatch

MAX_DIGESTS = 1 << 18  # At most this many samples of each part are compared.
MIN_SHARED_SAMPLES, MIN_SHARED_FRACTION = 4, 0.01  # Real data has a few duplicates.


class ExcessCheck:
    """A check, after the first epoch, for a stream that applies a limit or repeats samples in each worker.

    The parts only raise the suspicion, since data may have duplicates and files may be equally long. The
    length of the whole stream settles it, and is counted in a throwaway worker.
    """

    def __init__(self, dry_run: DryRun, peers: Peers) -> None:
        self.dry_run = dry_run
        self.peers = peers
        self.lengths: dict[int, int] = {}  # the number of samples in each finished worker's part
        self.digests: dict[int, Counter[int]] = defaultdict(Counter)
        self.is_done = False

    def recording(
        self, worker_batches: Iterator[tuple[int, WorkerBatch]]
    ) -> Iterator[tuple[int, WorkerBatch]]:
        """Pass on `(worker, batch)` pairs, and note the parts' lengths and the checksums of their samples."""
        for worker, worker_batch in worker_batches:
            batch = worker_batch.batch
            if len(self.digests[worker]) < MAX_DIGESTS:
                self.digests[worker].update(SavedStream.from_checkpoint(worker_batch.state).ahead or ())
            if batch.after.epoch > batch.epoch:
                self.lengths[worker] = batch.samples[-1] + 1
                self.dry_run = replace(self.dry_run, epoch=batch.epoch)
            yield worker, worker_batch

    def excess(self) -> str | None:
        """Return words for an error if the workers' parts have more samples than the whole stream, else None.

        All ranks must call this.
        """
        self.is_done = True
        local_parts = [
            (length, {digest for digest, count in self.digests[worker].items() if count == 1})
            for worker, length in self.lengths.items()
        ]
        self.digests.clear()
        parts = [part for rank_parts in self.peers.all_gather(local_parts) for part in rank_parts]
        if len(parts) < 2:
            return None
        lengths, digests = zip(*parts, strict=True)
        shared = len(set.intersection(*digests))
        may_repeat = shared >= max(MIN_SHARED_SAMPLES, MIN_SHARED_FRACTION * min(map(len, digests)))
        may_be_limited = len(set(lengths)) == 1 and self.may_have_length(lengths[0])
        if not (may_repeat or may_be_limited):
            return None
        total = sum(lengths)
        whole = self.peers.all_gather(self.dry_run.count_samples(total if may_repeat else lengths[0] + 1))[0]
        if whole is None:
            return None
        # Half of the expected excess is enough, since a stream may drop samples at random.
        repeats = may_repeat and 2 * (total - whole) > shared * (len(parts) - 1)
        if repeats or (may_be_limited and whole == lengths[0]):
            return f"has {whole} samples, but its {len(parts)} parts give {total}"
        return None

    def may_have_length(self, length: int) -> bool:
        """Return whether the whole stream may be as short as one part, `length`, and can be counted.

        Without a `len`, only a Hugging Face stream is counted, since another may be readable only once.
        """
        dataset = self.dry_run.reader.dataset
        declared = length_if_known(dataset)
        return holds_hugging_face_stream(dataset) if declared is None else declared == length
