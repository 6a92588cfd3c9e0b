"""Deciding into how many parts a stream (iterable dataset) can be split, for workers to read in parallel."""

import logging
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterableDataset

from data.loading.contents import is_hugging_face_stream, reachable_objects
from data.loading.hugging_face import is_split_by_node, may_take_or_skip

log = logging.getLogger("labrig")

SplitSetting = bool | Literal["by_worker", "by_rank"] | None  # a loader's `split_stream`


class Split(NamedTuple):
    """How an iterable dataset is split: each worker of each rank reads one part."""

    workers: int  # the number of workers per rank
    processes: int  # the world size
    by_rank: bool  # whether the dataset shards itself by rank
    # If this is set, all parts draw the same global random numbers up to each epoch's first sample. A dataset
    # that shuffles its files and then takes a slice of them needs that, or the slices would overlap.
    shares_opening_seed: bool = False
    is_assumed_endless: bool = False  # whether the split is only right if the dataset never ends
    # If this is set, the dataset's own code divides the samples. A Hugging Face stream inside it must then
    # give all its rows to every worker, and not take a part of its own as well.
    hides_part: bool = False

    def part(self, worker: int, rank: int) -> tuple[int, int]:
        """Return the `(id, num_workers)` that `get_worker_info` should report in this worker of this rank.

        Workers are numbered across all ranks, unless the dataset already shards itself by rank.
        """
        if self.by_rank:
            return worker, self.workers
        return worker * self.processes + rank, self.workers * self.processes


class PartLimit(NamedTuple):
    """The most parts that an iterable dataset can be split into, and the reason to show in the log."""

    parts: float
    reason: str = ""


NO_LIMIT = PartLimit(math.inf)
NOT_SPLITTABLE = PartLimit(1, "it does not choose a part by `torch.utils.data.get_worker_info()`")


def splits_by_rank(dataset: Any, setting: SplitSetting) -> bool:
    """Return whether an iterable dataset shards itself by distributed rank. `setting` is `split_stream`.

    Running the dataset cannot show that, since the ranks might also get different samples from mere
    shuffling. So the user declares it, with `split_stream: by_rank` or by calling Hugging Face's
    `split_dataset_by_node`.
    """
    if setting == "by_rank":
        return True
    return any(is_hugging_face_stream(stream) and is_split_by_node(stream) for stream in streams_in(dataset))


def streams_in(dataset: Any) -> list[Any]:
    """Return `dataset`, followed by each IterableDataset that is nested in its attributes."""
    return [
        value
        for _, value in reachable_objects(dataset)
        if value is dataset or isinstance(value, IterableDataset)
    ]


def holds_hugging_face_stream(dataset: Any) -> bool:
    return any(map(is_hugging_face_stream, streams_in(dataset)))


def declared_limit(dataset: Any) -> PartLimit:
    """Return how many workers can share an iterable dataset that the user has declared splittable.

    A Hugging Face dataset is limited by its number of shards. Any other has no limit.
    """
    return shard_limit(dataset) if is_hugging_face_stream(dataset) else NO_LIMIT


def observed_limit(dataset: Any, asks_for_worker_info: Callable[[Any], bool]) -> PartLimit:
    """Return how many workers can share an iterable dataset, judging by how the dataset behaves.

    A dataset counts as splittable if `asks_for_worker_info` sees it call `get_worker_info`, or if it is a
    Hugging Face dataset with several shards. A wrapper gets the lowest limit of its innermost datasets. If
    none of those shards itself by worker, the wrapper itself is tested.
    """

    def limit_of(stream: Any) -> PartLimit:
        """Return how many workers can share one iterable dataset, with the reason for any limit."""
        if not is_hugging_face_stream(stream):
            return NO_LIMIT if asks_for_worker_info(stream) else NOT_SPLITTABLE
        if may_take_or_skip(stream):
            return PartLimit(1, "its `take` or `skip` would choose other rows if it were split")
        return shard_limit(stream)

    nested_streams = streams_in(dataset)[1:]  # The first item is `dataset` itself.
    innermost = [stream for stream in nested_streams if len(streams_in(stream)) == 1]
    limits = [limit_of(stream) for stream in innermost]
    if all(limit == NOT_SPLITTABLE for limit in limits):
        return limit_of(dataset)
    return min(limits)


def shard_limit(stream: Any) -> PartLimit:
    """Return how many workers can share a Hugging Face IterableDataset. Each needs at least one shard."""
    if is_split_by_node(stream):  # Its number of shards may differ between the processes.
        return NO_LIMIT
    return PartLimit(stream.num_shards, f"it has {stream.num_shards} shard(s); store it in more files")


def choose_split(limit: PartLimit, name: str, workers: int, processes: int, by_rank: bool) -> Split | None:
    """Choose how many workers per rank read an iterable dataset, and log if some will be unused or idle.

    Return None if the dataset is not to be split, so that each rank reads all of it.

    Args:
        limit: The most parts that the dataset can be split into.
        name: The dataset's name, for the log.
        workers: The loader's `num_workers`.
        processes: The world size.
        by_rank: Whether the dataset shards itself by rank, so that `limit` applies to each rank separately.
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
