"""The `data_loader` settings of an experiment file, from which a feed (source of batches) is built."""

import logging
import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch.utils.data import BatchSampler

from concern.config.markers import Objection, Role, SuppliedArguments
from concern.errors import InputError, suggest
from concern.roles import Collator, Dataset, IndexSampler, Stream
from concern.seeding import derive_seed
from data.dataset_interface import collate_of, is_stream, loads_batches
from data.loading.collating import default_collate
from data.loading.contents import is_hugging_face_stream
from data.loading.feeds import SINGLE_PROCESS, BatchSizeFeed, Feed, Peers, Resumed
from data.loading.fetcher import EpochSetter, Fetcher, disable_opencv_threads
from data.loading.hugging_face import (
    collate_rows,
    has_hugging_face_dataset,
    is_from_transformers,
    is_hugging_face_stream_class,
    refuse_several_splits,
)
from data.loading.indexed import IndexedFeed
from data.loading.model_sampler import StepwiseFeed, StepwiseOrder
from data.loading.sampled import FixedOrder, SampledOrder, build_sampler
from data.loading.sampler import SeededOrder
from data.loading.streams.reader import StreamReader
from data.loading.streams.split import SplitSetting, splits_by_rank
from data.loading.thinning import may_drop_samples
from data.loading.token_labels import keeping_labels
from data.loading.worker_processes import default_start_method
from data.loading.workers import Workers

log = logging.getLogger("labrig")

AnySampler = Annotated[
    Callable[..., IndexSampler],
    Role("sampler", home="torch.utils.data"),
    SuppliedArguments(("data_source", "dataset"), if_missing=True),
]
KEYS_THAT_NEED_INDICES = ("weights", "sampler", "batch_sampler")
# This maps each kind of sampler to the settings that would have no effect if it were given.
OVERRULED_KEYS = {
    "sampler": ("weights", "shuffle"),
    "batch_sampler": ("sampler", "weights", "shuffle", "drop_last"),
}
SHUFFLE_BUFFER = 1000


@dataclass(kw_only=True)
class DataLoader:
    """Batches of a dataset, in an order that depends on the seed and the epoch alone.

    Args:
        dataset: A map-style or iterable (stream) dataset. Without one, a batch is the number `batch_size`.
        batch_size: The number of samples in a batch, over all processes.
        num_workers: Processes that fetch batches. They change no result, unless a stream is split among them.
        collect_fn: Joins samples into a batch. The default is the dataset's `collate`, or else
            `collate_rows` for a Hugging Face dataset and torch's collation for any other.
        shuffle: Whether each epoch has a new order. By default it is on for training, except for a stream.
        drop_last: Whether to leave out an epoch's short last batch. By default it is on for training.
        weights: Draw with replacement by these weights: a list, or the dataset's attribute of this name.
        start_method: How workers are started. The default is the system's way.
        sampler: Gives the indices of an epoch, as in torch. labrig supplies its `data_source` or `dataset`.
        batch_sampler: Gives whole batches of indices in the same way, instead of `batch_size`.
        shuffle_buffer: The number of rows in the shuffle buffer of a Hugging Face stream; by default 1000.
        split_stream: How a stream shards its samples. `by_rank` says that it picks its rank's shard itself,
            and `by_worker` that it shards only by `get_worker_info()`. `true` is `by_worker` with a check
            that the stream does not also depend on the rank, and `false` reads the stream whole. By default
            a training stream is split by worker if it is seen to call `get_worker_info()`.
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
    split_stream: SplitSetting = None

    alternatives = ("batch_size", "batch_sampler")

    def __post_init__(self) -> None:
        """Take a BatchSampler that is given as `sampler` for the `batch_sampler`, as torch's users mean it.

        That is unclear beside a `batch_size`, `drop_last` or `collect_fn`, so such a loader is left as it is.
        """
        sampler_class = self.sampler.func if isinstance(self.sampler, partial) else type(self.sampler)
        gives_batches = isinstance(sampler_class, type) and issubclass(sampler_class, BatchSampler)
        if gives_batches and self.batch_size == 1 and not (self.drop_last or self.collect_fn):
            self.sampler, self.batch_sampler = None, self.sampler

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error for each setting that conflicts with another or with the dataset's class.

        This runs before anything is built, so a component in `arguments` is still a planned constructor call.
        """
        keys = {key for key, value in arguments.items() if value is not None and value is not False}
        if arguments.get("start_method") not in (None, *multiprocessing.get_all_start_methods()):
            yield Objection("start_method", "this system cannot start workers that way", "use `spawn`")
        if arguments.get("weights") is not None and arguments.get("shuffle") is False:
            yield Objection("shuffle", "weighted sampling is always random", "remove `shuffle` or `weights`")
        for key in sorted(keys & OVERRULED_KEYS.keys()):
            for overruled in sorted(keys.intersection(OVERRULED_KEYS[key])):
                yield Objection(
                    overruled, f"`{overruled}` has no effect beside `{key}`", "remove one of them"
                )
        if "shuffle_buffer" in keys and "shuffle" not in keys:
            yield Objection("shuffle_buffer", "a stream is not shuffled by default", "add `shuffle: true`")
        dataset = getattr(arguments.get("dataset"), "component", None)
        if dataset is None or (isinstance(dataset, type) and is_stream(dataset)):
            for key in sorted(keys.intersection(keys_refused_for_stream(dataset))):
                yield Objection(key, f"`{key}` needs a dataset with indices", "remove it")
        collator: Any = arguments.get("collect_fn")
        is_transformers_collator = is_from_transformers(getattr(collator, "component", None))
        if is_transformers_collator and collator.arguments.get("seed") is not None:
            problem = "with a `seed`, the collator has a generator of its own, which a resume would restart"
            yield Objection(collator, problem, "remove `seed`; labrig seeds each batch")

    def by_name(self) -> dict[str, "DataLoader"]:
        """Return this loader under an empty name, so that callers can treat one loader like several."""
        return {"": self}

    def without_workers(self) -> Self:
        return replace(self, num_workers=0)

    @property
    def collate(self) -> Collator:
        """The function that joins samples into a batch."""
        if function := self.collect_fn or collate_of(self.dataset):
            return keeping_labels(function)
        return collate_rows if has_hugging_face_dataset(self.dataset) else default_collate

    @property
    def splits_by_rank(self) -> bool:
        """Whether the dataset is an iterable one that shards itself by distributed rank."""
        if self.dataset is None or not is_stream(type(self.dataset)):
            return False
        return splits_by_rank(self.dataset, self.split_stream)

    def feed(
        self,
        seed: int,
        training: bool,
        pin: bool = False,
        max_batches: int | None = None,
        peers: Peers = SINGLE_PROCESS,
        resumed: Resumed | None = None,
        training_feed: Feed | None = None,
    ) -> Feed:
        """Build the feed, which supplies this loader's batches. The caller must close it.

        Args:
            seed: The run's seed, from which the order of samples and their augmentation are derived.
            training: Whether the batches are for training, which changes their seeds and some defaults.
            pin: Whether workers put the batches in pinned memory, for a GPU.
            max_batches: The most batches in an epoch, for a debug run.
            peers: The distributed process group.
            resumed: This loader's state in the checkpoint being resumed, so that an iterable dataset stays
                split among workers as it was.
            training_feed: For a validation during training, the training feed, which must not be disturbed.
        """
        if self.dataset is None:
            return BatchSizeFeed(self.batch_size)
        disable_opencv_threads()
        self.refuse_unsuitable(self.dataset)
        seeds = seed, "train" if training else "validation"
        drop_last = training if self.drop_last is None else self.drop_last
        if is_stream(type(self.dataset)):
            # This is imported late, so that runs with a map-style dataset start sooner.
            from data.loading.streams.choosing import StreamFeedFactory

            reader = self.stream_reader(seeds, drop_last, max_batches)
            start_method = self.start_method or default_start_method()
            factory = StreamFeedFactory(reader, self.split_stream, self.num_workers, start_method, pin, peers)
            return factory.for_training(resumed) if training else factory.for_validation(training_feed)

        fetcher = self.fetcher(seeds)
        if self.sampler is None and self.batch_sampler is None:
            order = self.seeded_order(seed, training, drop_last, max_batches)
            return IndexedFeed(order, fetcher, self.workers(fetcher, pin), training_feed)
        batch_size = None if self.sampler is None else self.batch_size
        sampler = self.batch_sampler if self.sampler is None else self.sampler
        sampler = build_sampler(sampler, self.dataset, seed, training)
        arguments = sampler, self.dataset, batch_size, drop_last, seeds, max_batches, peers
        workers = self.workers(fetcher, pin)
        if not training:
            return IndexedFeed(FixedOrder(SampledOrder(*arguments)), fetcher, workers, training_feed)
        feed = StepwiseFeed(StepwiseOrder(*arguments), fetcher, workers)
        feed.look_for_model()
        return feed

    def workers(self, fetcher: Fetcher, pin: bool) -> Workers | None:
        """Return the workers for a map-style dataset, or None if it has none."""
        return Workers(fetcher, self.num_workers, self.start_method, pin) if self.num_workers else None

    def refuse_unsuitable(self, dataset: Any) -> None:
        """Raise an InputError if the dataset is unusable, or if this loader's settings do not apply to it.

        For example, an iterable dataset cannot have a `sampler`. The config check finds such conflicts early
        if the experiment file names a dataset class, but it cannot know what a factory function will return.
        """
        name = type(dataset).__name__
        refuse_several_splits(dataset)
        if isinstance(dataset, torch.utils.data.DataLoader) and not self.collect_fn:
            raise InputError(
                "`dataset` is a torch DataLoader, whose batches would be batched again; "
                "give its `.dataset` there, with `batch_size` and `collect_fn` beside it"
            )
        if is_stream(type(dataset)):
            refused_keys = keys_refused_for_stream(type(dataset))
            problem = f"needs a dataset with indices, but {name} is a stream"
        elif not len(dataset):
            raise InputError(f"the dataset {name} is empty")
        else:
            refused_keys = ("shuffle_buffer", "split_stream")
            problem = f"is for a stream, but {name} has indices"
        for key in refused_keys:
            if getattr(self, key) is not None and getattr(self, key) is not False:
                raise InputError(f"`{key}` {problem}; remove it")

    def stream_reader(self, seeds: tuple[int, str], drop_last: bool, max_batches: int | None) -> StreamReader:
        """Build the reader that batches this loader's iterable dataset.

        A Hugging Face dataset is first given a shuffle buffer, if `shuffle` is set. `seeds` is the run's seed
        and "train" or "validation".
        """
        stream: Any = self.dataset
        if self.shuffle and is_hugging_face_stream(stream):
            buffer_size = self.shuffle_buffer or SHUFFLE_BUFFER
            stream = stream.shuffle(seed=derive_seed(seeds[0], "order"), buffer_size=buffer_size)
        max_samples = max_batches * self.batch_size if max_batches else math.inf
        return StreamReader(stream, self.collate, self.batch_size, drop_last, seeds, max_samples)

    def fetcher(self, seeds: tuple[int, str]) -> Fetcher:
        """Build the Fetcher that loads and collates batches of this loader's map-style dataset.

        `seeds` is the run's seed and "train" or "validation".
        """
        may_repeat_samples = any(getattr(self, key) is not None for key in KEYS_THAT_NEED_INDICES)
        epochs = EpochSetter(self.dataset, seeds)
        in_batches = loads_batches(self.dataset)
        collate = self.collate
        return Fetcher(
            self.dataset,
            collate,
            *seeds,
            epochs,
            may_repeat_samples,
            in_batches,
            may_be_thinned=may_drop_samples(collate),
        )

    def seeded_order(
        self, seed: int, training: bool, drop_last: bool, max_batches: int | None
    ) -> SeededOrder:
        """Build the sample order of a map-style dataset, for a loader that has no sampler.

        The order is sequential, shuffled or weighted. Raise an InputError if `drop_last` would leave no
        batch. `training` is the default of `shuffle`.
        """
        dataset: Any = self.dataset
        size = len(dataset)
        if drop_last and size < self.batch_size:
            raise InputError(
                f"the dataset {type(dataset).__name__} has {size} samples, fewer than one batch of "
                f"{self.batch_size}; lower `batch_size`, or set `drop_last: false`"
            )
        shuffle = training if self.shuffle is None else self.shuffle
        weights = self.sample_weights(size)
        return SeededOrder(size, self.batch_size, shuffle, drop_last, seed, weights, max_batches)

    def sample_weights(self, size: int) -> np.ndarray | None:
        """Return the validated sampling weight of each of `size` samples, or None without `weights`.

        The `weights` setting is either a list, or the name of an attribute or a method of the dataset.
        """
        source: Any = self.weights
        if source is None:
            return None
        if isinstance(source, str):
            if not hasattr(self.dataset, source):
                names = [name for name in dir(self.dataset) if not name.startswith("_")]
                raise InputError(
                    f"`weights`: the dataset has no attribute `{source}`; {suggest(source, names)}"
                )
            source = getattr(self.dataset, source)
        weights = np.asarray(source() if callable(source) else source, dtype=np.float64)
        if weights.shape != (size,):
            raise InputError(f"`weights` holds {weights.size} numbers, but the dataset has {size} samples")
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError("`weights` must be finite, not negative and not all zero")
        return weights


def keys_refused_for_stream(stream_class: type | None) -> tuple[str, ...]:
    """Return the loader settings that are not allowed with an iterable dataset of this class.

    None means that the loader has no dataset. `shuffle` is allowed only for Hugging Face's IterableDataset.
    """
    if stream_class and is_hugging_face_stream_class(stream_class):
        return KEYS_THAT_NEED_INDICES
    return ("shuffle", *KEYS_THAT_NEED_INDICES)


def require_loader(loader: Any, key: str) -> None:
    """Raise an InputError if `loader` is a torch DataLoader, whose batches labrig could not resume.

    This happens when the setting `key` of the experiment file names a function that returns one. The config
    check cannot know what a function returns, so this is tested once the loader is built.
    """
    if isinstance(loader, torch.utils.data.DataLoader):
        raise InputError(
            f"`{key}` is a torch DataLoader, but labrig makes the batches itself, so as to resume them; "
            "have the function return the dataset, and write `{dataset: FUNCTION, batch_size: …}`"
        )
