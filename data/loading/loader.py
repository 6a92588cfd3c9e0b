"""How a dataset is cut into batches."""

import logging
import math
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from concern.config.slots import Objection, Role, Supplied
from concern.errors import InputError, suggest
from concern.roles import Collator, Dataset, IndexSampler, Stream
from concern.seeding import derive_seed
from data.loading.contents import is_hugging_face_stream, iterators_in
from data.loading.feeds import ALONE, Feed, IndexedFeed, Peers, SizeFeed
from data.loading.fetcher import (
    EpochSetter,
    Fetcher,
    default_collate,
    disable_opencv_threads,
    loads_in_batches,
)
from data.loading.hugging_face import collate_rows, has_rows, is_from_transformers, refuse_several_splits
from data.loading.sampled import DrawnOnce, SampledFeed, SampledOrder, completed
from data.loading.sampler import Sampler
from data.loading.streams.feed import StreamFeed
from data.loading.streams.reader import StreamReader
from data.loading.streams.split import choose_split, split_on_resume, splits_by_rank
from data.loading.streams.worker_feeds import SplitFeed, WorkerFeed
from data.loading.workers import Workers, default_start_method

log = logging.getLogger("labrig")

AnySampler = Annotated[
    Callable[..., IndexSampler],
    Role("sampler", home="torch.utils.data"),
    Supplied(("data_source", "dataset"), if_missing=True),
]
NEED_INDICES = ("weights", "sampler", "batch_sampler")
# Keys that decide the order, each with those that it leaves without effect.
REPLACES = {
    "sampler": ("weights", "shuffle"),
    "batch_sampler": ("sampler", "weights", "shuffle", "drop_last"),
}
SHUFFLE_BUFFER = 1000


class Resumed(NamedTuple):
    """What the checkpoint that is resumed holds of a feed."""

    state: Any


@dataclass(kw_only=True)
class DataLoader:
    """Batches of a dataset, in an order that depends on the seed and the epoch alone.

    Args:
        dataset: Indexed or iterable. Without one, each batch is the number `batch_size`.
        batch_size: Samples in a batch.
        num_workers: Processes that fetch batches; they change no result, unless a stream is split among them.
        collect_fn: Joins samples into a batch; by default the dataset's `collate`, or else torch's.
        shuffle: By default on for training, except for a stream.
        drop_last: Leave out an epoch's short last batch; by default on for training.
        weights: Draw with replacement by these weights: a list, or the dataset's attribute of this name.
        start_method: How workers start; by default the system's way.
        sampler: Gives the indices of an epoch, as in torch. labrig supplies its `data_source` or `dataset`.
        batch_sampler: The same for whole batches, in place of `batch_size`.
        shuffle_buffer: The samples that `shuffle` holds of a Hugging Face stream; by default 1000.
        split_stream: Each worker and process reads a part; by default for training, if the stream can.
    """

    dataset: Dataset | Annotated[Stream, Role("dataset")] | None = None
    batch_size: PositiveInt = 1
    num_workers: NonNegativeInt = 0
    collect_fn: Collator | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    weights: str | Sequence[NonNegativeFloat] | None = None
    start_method: Literal["fork", "spawn", "forkserver"] | None = None
    sampler: AnySampler | None = None
    batch_sampler: AnySampler | None = None
    shuffle_buffer: PositiveInt | None = None
    split_stream: bool | None = None

    alternatives = ("batch_size", "batch_sampler")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        given = {key for key, value in arguments.items() if value is not None and value is not False}
        if arguments.get("start_method") not in (None, *multiprocessing.get_all_start_methods()):
            yield Objection("start_method", "this system cannot start workers that way", "use `spawn`")
        if arguments.get("weights") is not None and arguments.get("shuffle") is False:
            yield Objection("shuffle", "weighted sampling is always random", "remove `shuffle` or `weights`")
        for key in sorted(given & REPLACES.keys()):
            for other in sorted(given.intersection(REPLACES[key])):
                yield Objection(other, f"`{other}` has no effect beside `{key}`", "remove one of them")
        if "shuffle_buffer" in given and "shuffle" not in given:
            yield Objection("shuffle_buffer", "a stream is not shuffled by default", "add `shuffle: true`")
        dataset = getattr(arguments.get("dataset"), "component", None)
        if dataset is None or (isinstance(dataset, type) and is_stream(dataset)):
            can_shuffle = str(getattr(dataset, "__module__", "")).startswith("datasets.")
            for key in sorted(
                given.intersection(NEED_INDICES if can_shuffle else ("shuffle", *NEED_INDICES))
            ):
                yield Objection(key, f"`{key}` needs a dataset with indices", "remove it")
        collator: Any = arguments.get("collect_fn")
        if (
            is_from_transformers(getattr(collator, "component", None))
            and collator.arguments.get("seed") is not None
        ):
            problem = "with a `seed`, the collator has a generator of its own, which a resume would restart"
            yield Objection(collator, problem, "remove `seed`; labrig seeds each batch")

    def by_name(self) -> dict[str, "DataLoader"]:
        return {"": self}

    @property
    def collate(self) -> Collator:
        """The function that joins samples into a batch."""
        if given := self.collect_fn or getattr(self.dataset, "collate", None):
            return given
        return collate_rows if has_rows(self.dataset) else default_collate

    @property
    def splits_by_rank(self) -> bool:
        """Whether the dataset is a stream that gives each process its own part."""
        return self.dataset is not None and is_stream(type(self.dataset)) and splits_by_rank(self.dataset)

    def without_workers(self) -> Self:
        return replace(self, num_workers=0)

    def feed(
        self,
        seed: int,
        training: bool,
        pin: bool = False,
        max_batches: int | None = None,
        peers: Peers = ALONE,
        resumed: Resumed | None = None,
    ) -> Feed:
        dataset: Any = self.dataset
        if dataset is None:
            return SizeFeed(self.batch_size)
        disable_opencv_threads()
        self.refuse_unsuitable(dataset)
        seeds = seed, "train" if training else "validation"
        collate: Any = self.collate
        drop_last = training if self.drop_last is None else self.drop_last
        if is_stream(type(dataset)):
            if self.shuffle and not is_hugging_face_stream(dataset):
                log.warning(f"{type(dataset).__name__} is read in its own order; `shuffle` has no effect")
            elif self.shuffle:
                order = derive_seed(seed, "order")
                dataset = dataset.shuffle(seed=order, buffer_size=self.shuffle_buffer or SHUFFLE_BUFFER)
            limit = max_batches * self.batch_size if max_batches else math.inf
            reader = StreamReader(dataset, collate, self.batch_size, drop_last, seeds, limit)
            return self.stream_feed(reader, training, pin, peers, resumed)

        repeats = any(getattr(self, key) is not None for key in NEED_INDICES)
        fetcher = Fetcher(
            dataset, collate, *seeds, EpochSetter(dataset, seeds), repeats, loads_in_batches(dataset)
        )
        workers = Workers(fetcher, self.num_workers, self.start_method, pin) if self.num_workers else None
        if self.sampler is None and self.batch_sampler is None:
            return IndexedFeed(self.own_sampler(seed, training, drop_last, max_batches), fetcher, workers)
        given, size = (self.batch_sampler, None) if self.sampler is None else (self.sampler, self.batch_size)
        sampler = completed(given, dataset, seed, training)
        sampled = SampledOrder(sampler, dataset, size, drop_last, seeds, max_batches, peers)
        return (
            SampledFeed(sampled, fetcher, workers)
            if training
            else IndexedFeed(DrawnOnce(sampled), fetcher, workers)
        )

    def refuse_unsuitable(self, dataset: Any) -> None:
        """What the check cannot know of a dataset that a function returns."""
        name = type(dataset).__name__
        refuse_several_splits(dataset)
        if isinstance(dataset, torch.utils.data.DataLoader) and not self.collect_fn:
            raise InputError(
                "`dataset` is a torch DataLoader, whose batches would be batched again; "
                "give its `.dataset` there, with `batch_size` and `collect_fn` beside it"
            )
        if is_stream(type(dataset)):
            keys: Sequence[str] = NEED_INDICES
            problem = f"needs a dataset with indices, but {name} is a stream"
        elif not len(dataset):
            raise InputError(f"the dataset {name} is empty")
        else:
            keys, problem = ("shuffle_buffer", "split_stream"), f"is for a stream, but {name} has indices"
        for key in keys:
            if getattr(self, key) is not None and getattr(self, key) is not False:
                raise InputError(f"`{key}` {problem}; remove it")

    def stream_feed(
        self, reader: StreamReader, training: bool, pin: bool, peers: Peers, resumed: Resumed | None
    ) -> Feed:
        processes, start_method = peers.share.size, self.start_method or default_start_method()
        split = choose_split(reader.dataset, self.split_stream, training, self.num_workers, processes)
        if resumed:
            split = split_on_resume(reader.dataset, split, resumed.state, processes)
        if split:
            return SplitFeed(reader, start_method, pin, split, peers)
        if self.num_workers and (sources := iterators_in(reader.dataset)):
            log.warning(f"{next(iter(sources.values()))} is open already, so it is read without workers")
        elif self.num_workers:
            return WorkerFeed(reader, start_method, pin)
        return StreamFeed(reader)

    def own_sampler(self, seed: int, training: bool, drop_last: bool, max_batches: int | None) -> Sampler:
        dataset: Any = self.dataset
        size = len(dataset)
        if drop_last and size < self.batch_size:
            raise InputError(
                f"the dataset {type(dataset).__name__} has {size} samples, fewer than one batch of "
                f"{self.batch_size}; lower `batch_size`, or set `drop_last: false`"
            )
        shuffle = training if self.shuffle is None else self.shuffle
        return Sampler(
            size, self.batch_size, shuffle, drop_last, seed, self.sample_weights(size), max_batches
        )

    def sample_weights(self, size: int) -> np.ndarray | None:
        given: Any = self.weights
        if given is None:
            return None
        if isinstance(given, str):
            if not hasattr(self.dataset, given):
                names = [name for name in dir(self.dataset) if not name.startswith("_")]
                raise InputError(
                    f"`weights`: the dataset has no attribute `{given}`; {suggest(given, names)}"
                )
            given = getattr(self.dataset, given)
        weights = np.asarray(given() if callable(given) else given, dtype=np.float64)
        if weights.shape != (size,):
            raise InputError(f"`weights` holds {weights.size} numbers, but the dataset has {size} samples")
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError("`weights` must be finite, not negative and not all zero")
        return weights


def require_loader(loader: Any, key: str) -> None:
    """For one that a function returned, which the check cannot see."""
    if isinstance(loader, torch.utils.data.DataLoader):
        raise InputError(
            f"`{key}` is a torch DataLoader, but labrig makes the batches itself, so as to resume them; "
            "have the function return the dataset, and write `{dataset: FUNCTION, batch_size: …}`"
        )


def is_stream(kind: type) -> bool:
    return issubclass(kind, torch.utils.data.IterableDataset) or not (
        hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    )


def loading_feed(frame: FrameType) -> Feed | None:
    """The feed that is making a batch in this call stack, or waiting for one. Asking costs a step nothing."""
    loading = (IndexedFeed.fetch.__code__, StreamFeed.epoch.__code__, WorkerFeed.received.__code__)
    callers = (caller for caller, _ in traceback.walk_stack(frame) if caller.f_code in loading)
    return next((caller.f_locals["self"] for caller in callers), None)
