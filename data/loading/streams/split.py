"""Into how many parts a stream can be split, for the workers and processes to read side by side."""

import logging
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterableDataset

from data.loading.contents import contents, is_hugging_face_stream
from data.loading.hugging_face import is_split_by_node, may_take_or_skip

log = logging.getLogger("labrig")

SplitSetting = bool | Literal["by_worker", "by_rank"] | None  # a loader's `split_stream`


class Split(NamedTuple):
    """How a stream is split: each worker of each process reads one part."""

    workers: int  # in each process
    processes: int
    by_rank: bool  # whether the stream itself takes its process's part, and so is told only of local workers

    def part(self, worker: int, rank: int) -> tuple[int, int]:
        """Return the `id` and `num_workers` that `get_worker_info` gives to this worker of this process."""
        if self.by_rank:
            return worker, self.workers
        return worker * self.processes + rank, self.workers * self.processes


class PartLimit(NamedTuple):
    """The most parts that a stream can be split into, and the reason, for a message."""

    parts: float
    reason: str = ""


NO_LIMIT = PartLimit(math.inf)
NOT_SPLITTABLE = PartLimit(1, "it does not choose a part by `torch.utils.data.get_worker_info()`")


def splits_by_rank(dataset: Any, setting: SplitSetting) -> bool:
    """Return whether a stream takes its own process's part.

    Running it cannot show that, since its samples may differ between processes only by being shuffled. So the
    user says so, with `split_stream: by_rank` or by calling Hugging Face's `split_dataset_by_node`.
    """
    if setting == "by_rank":
        return True
    return any(is_hugging_face_stream(stream) and is_split_by_node(stream) for stream in streams_in(dataset))


def streams_in(dataset: Any) -> list[Any]:
    """Return a stream, and then each IterableDataset that it holds, however deep."""
    return [part for _, part in contents(dataset) if part is dataset or isinstance(part, IterableDataset)]


def holds_hugging_face_stream(dataset: Any) -> bool:
    return any(map(is_hugging_face_stream, streams_in(dataset)))


def declared_limit(dataset: Any) -> PartLimit:
    """Return the most parts for a stream that the user says can be split.

    Only a count of shards limits it.
    """
    return shard_limit(dataset) if is_hugging_face_stream(dataset) else NO_LIMIT


def observed_limit(dataset: Any, asks_for_worker_info: Callable[[Any], bool]) -> PartLimit:
    """Return the most parts for a stream, going by whether it is seen to call `get_worker_info`.

    A wrapper can be split as far as all the streams inside it can. If none of those takes a part, the wrapper
    may still do so itself.
    """

    def limit_of(stream: Any) -> PartLimit:
        if not is_hugging_face_stream(stream):
            return NO_LIMIT if asks_for_worker_info(stream) else NOT_SPLITTABLE
        if may_take_or_skip(stream):
            return PartLimit(1, "its `take` or `skip` would choose other rows if it were split")
        return shard_limit(stream)

    innermost = [stream for stream in streams_in(dataset)[1:] if len(streams_in(stream)) == 1]
    limits = [limit_of(stream) for stream in innermost]
    if all(limit == NOT_SPLITTABLE for limit in limits):
        return limit_of(dataset)
    return min(limits)


def shard_limit(stream: Any) -> PartLimit:
    """Return the most parts for a Hugging Face stream, which gives each part whole shards."""
    if is_split_by_node(stream):  # Its number of shards may differ between the processes.
        return NO_LIMIT
    return PartLimit(stream.num_shards, f"it has {stream.num_shards} shard(s); store it in more files")


def split_within(limit: PartLimit, name: str, workers: int, processes: int, by_rank: bool) -> Split | None:
    """Return the split with as many of the workers as the limit allows, and log what falls short.

    None means that each process is to read the whole stream.
    """
    sharing_processes = 1 if by_rank else processes
    used_workers = int(min(max(workers, 1), limit.parts / sharing_processes))
    if not used_workers:
        log.warning(f"each process reads all of {name} and keeps its share, as {limit.reason}")
        return None
    if used_workers < workers:
        log.info(f"reading {name} with {used_workers} of the {workers} workers, as {limit.reason}")
    if limit.parts < math.inf and limit.parts % sharing_processes:
        log.warning(
            f"{name} has {limit.parts} shards for {sharing_processes} processes, so some will idle at the "
            "end of each epoch, and those batches are smaller; use a multiple of that number, or "
            "`split_stream: false`"
        )
    return Split(used_workers, processes, by_rank) if used_workers * processes > 1 else None
