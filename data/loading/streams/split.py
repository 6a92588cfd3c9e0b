"""Whether a stream can be split among workers and processes, and into how many parts."""

import inspect
import logging
import math
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from concern.errors import InputError
from data.loading.contents import contents, is_hugging_face_stream
from data.loading.hugging_face import counts_rows, is_split_by_node

log = logging.getLogger("labrig")

LAYOUT = "labrig.split_stream"  # the key of a split stream's state in a checkpoint
RANK_WORDS = {"get_rank", "get_world_size", "world_size", "RANK", "WORLD_SIZE"}
DEEPEST_CALL = 3


class Split(NamedTuple):
    workers: int  # of each process; each reads one part
    processes: int
    by_rank: bool  # whether the stream finds its process's part by itself

    def part(self, worker: int, rank: int) -> tuple[int, int]:
        """The `id` and `num_workers` that this worker is told."""
        if self.by_rank:
            return worker, self.workers
        return worker * self.processes + rank, self.workers * self.processes


class Limit(NamedTuple):
    parts: float
    reason: str = ""


def choose_split(
    dataset: Any, wanted: bool | None, training: bool, workers: int, processes: int
) -> Split | None:
    """None if each process is to read all of the stream."""
    if wanted is False:
        return None
    by_rank = processes > 1 and splits_by_rank(dataset)
    if not (training or wanted):  # so that no score depends on the number of workers
        return Split(1, processes, by_rank) if by_rank else None
    most, reason = most_parts(dataset, trusted=bool(wanted))
    sharing = 1 if by_rank else processes
    each = int(min(max(workers, 1), most / sharing))
    name = type(dataset).__name__
    if not each:
        log.warning(f"each process reads all of {name} and keeps its share, as {reason}")
        return None
    if each < workers:
        log.info(f"reading {name} with {each} of the {workers} workers, as {reason}")
    if most < math.inf and most % sharing:
        log.warning(
            f"{name} has {most} shards for {sharing} processes, so some will idle at the end of each epoch, "
            "and those batches are smaller; use a multiple of that number, or `split_stream: false`"
        )
    return Split(each, processes, by_rank) if each * processes > 1 else None


def split_on_resume(dataset: Any, chosen: Split | None, saved: Any, processes: int) -> Split | None:
    """The split decides the order of the samples, so a run keeps the one that it began with."""
    stored = saved[LAYOUT] if isinstance(saved, dict) and LAYOUT in saved else None
    before, name = Split(*stored["split"]) if stored else None, type(dataset).__name__
    if before == chosen:
        return chosen
    if before is None:
        log.warning(f"this run began with {name} unsplit, and keeps it so, since a split changes its order")
        return None
    assert stored
    if before.processes == processes and (before.workers == 1 or most_parts(dataset).parts > 1 or chosen):
        log.warning(
            f"this run began with {name} split for num_workers={before.workers}, and keeps that number, "
            "since another changes its order"
        )
        return before
    if not stored["between_epochs"]:
        raise InputError(
            f"the checkpoint is in the middle of an epoch of {name}, which was split among "
            f"{before.processes * before.workers} workers in {before.processes} process(es), and cannot be "
            f"split in another way; resume the same stream with -g {before.processes}, or from the end of an "
            "epoch, or give the checkpoint as --weights"
        )
    log.warning(f"{name} is split in another way from this epoch on, which changes its order")
    return chosen


def most_parts(dataset: Any, trusted: bool = False) -> Limit:
    """A wrapper that leaves the splitting to the streams inside it can be split as far as all of those."""
    if not is_hugging_face_stream(dataset) and (trusted or "get_worker_info" in words_in(dataset)):
        return Limit(math.inf)
    innermost = [one for one in streams_in(dataset) if len(streams_in(one)) == 1]
    return min((own_limit(one, trusted) for one in innermost), default=own_limit(dataset, trusted))


def own_limit(stream: Any, trusted: bool) -> Limit:
    if not is_hugging_face_stream(stream):
        if "get_worker_info" in words_in(stream):
            return Limit(math.inf)
        return Limit(1, "it does not choose a part by `torch.utils.data.get_worker_info()`")
    if counts_rows(stream) and not trusted:
        return Limit(1, "its `take` or `skip` would choose other rows if it were split")
    if is_split_by_node(stream):  # its number of shards may differ between the processes
        return Limit(math.inf)
    return Limit(stream.num_shards, f"it has {stream.num_shards} shard(s); store it in more files")


def splits_by_rank(dataset: Any) -> bool:
    return any(
        is_split_by_node(one) if is_hugging_face_stream(one) else RANK_WORDS & words_in(one)
        for one in streams_in(dataset)
    )


def streams_in(dataset: Any) -> list[Any]:
    return [one for _, one in contents(dataset) if one is dataset or isinstance(one, IterableDataset)]


def words_in(stream: Any) -> set[str]:
    """The names and strings in the code of a stream's class, of functions it holds, and of what those call.

    Trying a stream out would use up samples, and takes minutes if it has a large buffer to fill.
    """
    methods = [one for kind in type(stream).__mro__ for one in vars(kind).values()]
    functions = [getattr(one, "fget", None) or getattr(one, "__func__", one) for one in methods]
    functions += [one for _, one in contents(stream) if isinstance(one, FunctionType)]
    words: set[str] = set()
    for _ in range(DEEPEST_CALL):
        callers, functions = set(filter(is_followed, functions)), []
        for function in map(inspect.unwrap, callers):
            names = set(words_of(function.__code__))
            words |= names
            used = [function.__globals__.get(name) for name in names]
            functions += used + [
                vars(one).get(name) for one in used if inspect.ismodule(one) for name in names
            ]
    return words


def is_followed(value: Any) -> bool:
    if not (isinstance(value, FunctionType) and isinstance(inspect.unwrap(value), FunctionType)):
        return False
    return str(value.__module__).partition(".")[0] not in ("torch", "datasets", "transformers")


def words_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from words_of(constant)
        elif isinstance(constant, str):
            yield constant
