"""How a dataset is cut into batches."""

import logging
import multiprocessing
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from concern.config.slots import Objection, Role
from concern.errors import InputError, suggest
from concern.roles import Collator, Dataset, Stream
from data.feeds import Feed, IndexedFeed, SizeFeed
from data.fetcher import EpochSetter, Fetcher, default_collate, disable_opencv_threads
from data.sampler import Sampler
from data.streams import StreamFeed
from data.workers import Workers

log = logging.getLogger("labrig")


@dataclass(kw_only=True)
class DataLoader:
    """Batches of a dataset, in an order that depends on the seed and the epoch alone.

    Args:
        dataset: Indexed or iterable. Without one, each batch is the number `batch_size`.
        batch_size: Samples in a batch.
        num_workers: Processes that fetch batches; they change no result.
        collect_fn: Joins samples into a batch; by default the dataset's `collate`, or else torch's.
        shuffle: By default on for training.
        drop_last: Leave out an epoch's short last batch; by default on for training.
        weights: Draw with replacement by these weights: a list, or the dataset's attribute of this name.
        start_method: How workers start; by default the system's way.
    """

    dataset: Dataset | Annotated[Stream, Role("dataset")] | None = None
    batch_size: PositiveInt = 1
    num_workers: NonNegativeInt = 0
    collect_fn: Collator | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    weights: str | Sequence[NonNegativeFloat] | None = None
    start_method: Literal["fork", "spawn", "forkserver"] | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if arguments.get("start_method") not in (None, *multiprocessing.get_all_start_methods()):
            yield Objection("start_method", "this system cannot start workers that way", "use `spawn`")
        if arguments.get("weights") is not None and arguments.get("shuffle") is False:
            yield Objection("shuffle", "weighted sampling is always random", "remove `shuffle` or `weights`")
        dataset = getattr(arguments.get("dataset"), "component", None)
        if dataset is None or (isinstance(dataset, type) and is_stream(dataset)):
            for key in ("shuffle", "weights"):
                if arguments.get(key):
                    yield Objection(key, f"`{key}` needs a dataset with indices", "remove it")

    def feed(self, seed: int, training: bool, pin: bool = False, max_batches: int | None = None) -> Feed:
        dataset: Any = self.dataset
        if dataset is None:
            return SizeFeed(self.batch_size)
        disable_opencv_threads()
        name, split = type(dataset).__name__, "train" if training else "validation"
        collate: Any = self.collect_fn or getattr(dataset, "collate", None) or default_collate
        drop_last = training if self.drop_last is None else self.drop_last
        if is_stream(type(dataset)):
            if self.num_workers:
                log.warning(f"{name} is read in order, so in the main process; `num_workers` has no effect")
            return StreamFeed(dataset, collate, self.batch_size, drop_last, (seed, split), max_batches)
        size = len(dataset)
        if not size:
            raise InputError(f"the dataset {name} is empty")
        if drop_last and size < self.batch_size:
            raise InputError(
                f"the dataset {name} has {size} samples, fewer than one batch of {self.batch_size}; "
                "lower `batch_size`, or set `drop_last: false`"
            )
        shuffle = training if self.shuffle is None else self.shuffle
        sampler = Sampler(
            size, self.batch_size, shuffle, drop_last, seed, self.sample_weights(size), max_batches
        )
        epochs = EpochSetter(dataset, (seed, split))
        fetcher = Fetcher(dataset, collate, seed, split, epochs, with_replacement=self.weights is not None)
        workers = Workers(fetcher, self.num_workers, self.start_method, pin) if self.num_workers else None
        return IndexedFeed(sampler, fetcher, workers)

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


def is_stream(kind: type) -> bool:
    return issubclass(kind, torch.utils.data.IterableDataset) or not (
        hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    )


def loading_feed(frame: FrameType) -> Feed | None:
    """The feed that is making a batch in this call stack, or waiting for one. Asking costs a step nothing."""
    loading = (IndexedFeed.fetch.__code__, StreamFeed.epoch.__code__)
    callers = (caller for caller, _ in traceback.walk_stack(frame) if caller.f_code in loading)
    return next((caller.f_locals["self"] for caller in callers), None)
