"""The feed for a dataset whose order comes from one of torch's samplers, or from the user's."""

import copy
import functools
import inspect
import logging
import math
import random
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from concern.errors import InputError
from concern.seeding import derive_seed, seed_globals
from concern.snapshots import GENERATOR_TYPES, GLOBAL_GENERATORS
from data.dataset_interface import has_state, length_if_known
from data.loading.changes.snapshot import DatasetSnapshot
from data.loading.contents import contents
from data.loading.feeds import Batch, EpochLength, Peers
from data.loading.fetcher import fail_while, one_thread
from data.loading.indexed import IndexedFeed
from data.loading.sampler import BatchRequest, Position, Share

log = logging.getLogger("labrig")

STATE_KEY = "labrig.sampler"  # under which a checkpoint holds this feed's state
DRAWN_AT_ONCE = 4096  # from a sampler without a length, which may never end


def build_sampler(sampler: Any, dataset: Any, seed: int, training: bool) -> Any:
    """Return the sampler, built with the dataset and labrig's defaults if the file left those out.

    labrig splits each batch among the processes itself, so a sampler that takes only a part is refused.
    """
    if isinstance(sampler, functools.partial):
        defaults = {"data_source": dataset, "dataset": dataset, "num_replicas": 1, "rank": 0}
        defaults |= {"seed": seed % 2**31, "shuffle": training}
        missing = inspect.signature(sampler.func).parameters.keys() - sampler.keywords.keys()
        seed_globals(seed, "build", "sampler")
        sampler = sampler(**{name: value for name, value in defaults.items() if name in missing})
    for candidate in (sampler, getattr(sampler, "sampler", None)):  # A BatchSampler holds another.
        parts = getattr(candidate, "num_replicas", None) or 1
        if parts > 1:
            raise InputError(
                f"{type(candidate).__name__} gives one of {parts} parts, but labrig splits each batch "
                "among the processes itself; give it `num_replicas: 1` and `rank: 0`"
            )
    return sampler


class EpochDraw(NamedTuple):
    """What is needed to draw an epoch's order again, and to tell whether it came out the same."""

    epoch: int
    state_before: Any  # the sampler's `state_dict`, if it has one
    digest: int


@dataclass
class SampledOrder:
    """The Order that a sampler gives. Each epoch is drawn in the main process, from seeded generators."""

    sampler: Any
    dataset: Any
    batch_size: int | None  # None if the sampler gives whole batches
    drop_last: bool
    seeds: tuple[int, str]
    max_batches: int | None
    peers: Peers

    def __post_init__(self) -> None:
        self.name = type(self.sampler).__name__
        self.size = len(self.dataset)
        self.is_stateful = has_state(self.sampler)
        self.latest_draw: EpochDraw | None = None  # After a resume, this is at first the checkpoint's.
        seed_globals(*self.seeds, "sampler")
        self.length = length_if_known(self.sampler)

    def samples(self) -> int | None:
        """Return the number of samples in an epoch. A batch sampler is taken to give the whole dataset."""
        if self.length is None:
            return None
        if self.batch_size:
            return min(self.length, (self.batches_left(0) or 0) * self.batch_size)
        batch_size = getattr(self.sampler, "batch_size", None)
        if isinstance(self.sampler, torch.utils.data.BatchSampler) and batch_size:
            return self.length * batch_size
        return self.size

    def batches_left(self, sample: int) -> int | None:
        """Return the number of batches in a whole epoch. From a later sample on, it is unknown."""
        if self.length is None or sample:
            return None
        size = self.batch_size or 1
        batches = self.length // size if self.drop_last else math.ceil(self.length / size)
        return min(batches, self.max_batches or batches)

    def sampler_state(self) -> Any:
        """Return a copy of the sampler's `state_dict`, or None if it has none."""
        return copy.deepcopy(self.sampler.state_dict()) if self.is_stateful else None

    def load_sampler_state(self, state: Any) -> None:
        if self.is_stateful and state is not None:
            self.sampler.load_state_dict(copy.deepcopy(state))

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        """Draw the epoch's order, and return the requests for its batches from `position` on.

        If a checkpoint was taken within this epoch, the order is drawn again from the state that the sampler
        had then, and is compared with the earlier draw.
        """
        epoch, current_state = position.epoch, self.sampler_state()
        earlier = self.latest_draw if self.latest_draw and self.latest_draw.epoch == epoch else None
        if earlier:
            self.load_sampler_state(earlier.state_before)
        self.seed_epoch(epoch)
        portions = self.draw(epoch)
        first_portion = next(portions, [])
        digest = zlib.crc32(repr(first_portion).encode())
        self.latest_draw = EpochDraw(epoch, earlier.state_before if earlier else current_state, digest)
        if earlier and self.length is not None:
            self.load_sampler_state(current_state)  # A hook may have changed it since the earlier draw.
        if earlier and earlier.digest != digest:
            log.warning(
                f"{self.name} does not give the order that it gave before the stop, so this run differs from "
                "a straight one; unless it or its data was changed, keep all it needs in a `state_dict`"
            )
        if len(set(self.peers.all_gather(digest))) > 1:
            raise InputError(
                f"{self.name} gives each process another order, but labrig splits each batch among them "
                "itself; make it give all the samples, and draw from the global generators"
            )
        return self.requests(chain(first_portion, chain.from_iterable(portions)), position, share)

    def replay(self, epochs: range) -> None:
        """Draw the epochs before a resume again, if the sampler has no state but changes as it draws.

        A sampler that counts the epochs itself is one such. The first epoch shows whether it changes.
        """
        if self.is_stateful:
            return
        for epoch in epochs:
            self.seed_epoch(epoch)
            before = DatasetSnapshot(self.sampler, thorough=True)
            deque(self.draw(epoch), maxlen=0)
            if all(
                change.kind == "generator" for change in before.changes() + before.changes_in_large_parts()
            ):
                return

    def seed_epoch(self, epoch: int) -> None:
        """Seed the global generators and any that the sampler holds, and call the sampler's `set_epoch`."""
        seed_globals(*self.seeds, "sampler", epoch)
        ids_in_dataset = {id(part) for _, part in contents(self.dataset)}
        for path, part in contents(self.sampler):
            if (
                isinstance(part, GENERATOR_TYPES)
                and part not in GLOBAL_GENERATORS
                and id(part) not in ids_in_dataset
            ):
                reseed(part, derive_seed(*self.seeds, path, epoch))
        inner: Any = getattr(self.sampler, "sampler", None)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        elif hasattr(inner, "set_epoch"):  # torch's BatchSampler does not pass the call on.
            inner.set_epoch(epoch)

    def draw(self, epoch: int) -> Iterator[list[Any]]:
        """Yield what the sampler gives, in portions.

        A sampler that has a length is read in one portion, so that no later step can change the order.
        """
        items = chain.from_iterable([self.sampler])  # This calls `iter` only once the generators are seeded.
        portion_size = DRAWN_AT_ONCE if self.length is None else None
        for number in count():
            seed_globals(*self.seeds, "sampler", epoch, number)
            try:
                with one_thread():
                    portion = list(map(as_python_value, islice(items, portion_size)))
            except Exception as error:
                fail_while(f"drawing epoch {epoch} from {self.name}", error)
            if not portion:
                return
            yield portion

    def requests(self, items: Iterator[Any], start: Position, share: Share) -> Iterator[BatchRequest]:
        """Yield a request for each batch of an epoch from `start` on.

        `items` is all that the sampler gave.
        """
        sample = start.sample
        batches = islice(self.batches(items, sample), self.max_batches)
        for indices, following in pairwise(chain(batches, [[]])):
            yield BatchRequest(Position(start.epoch, sample), indices, not following, share)
            sample += len(indices)
        if not sample:
            fix = (
                "lower `batch_size`, or set `drop_last: false`" if self.batch_size else "check its arguments"
            )
            raise InputError(f"{self.name} gave no batch in epoch {start.epoch}; {fix}")

    def batches(self, items: Iterator[Any], skipped: int) -> Iterator[list[Any]]:
        """Yield the indices of each batch, leaving out the first `skipped` samples of the epoch."""
        if self.batch_size:
            items = islice(items, skipped, None)
            while batch := list(islice(items, self.batch_size)):
                if isinstance(batch[0], list):
                    raise InputError(f"{self.name} gives lists of indices; name it as the `batch_sampler`")
                if len(batch) == self.batch_size or not self.drop_last:
                    yield batch
            return
        for batch in items:
            if isinstance(batch, int):
                raise InputError(f"{self.name} gives single indices; name it as the `sampler`")
            if rest := list(batch)[skipped:]:
                yield rest
            skipped = max(skipped - len(batch), 0)


def as_python_value(item: Any) -> Any:
    """Return an index or a list of indices with Python's numbers in place of tensors and NumPy's values."""
    if isinstance(item, list):
        return list(map(as_python_value, item))
    return item.tolist() if hasattr(item, "tolist") else item


def reseed(generator: Any, seed: int) -> None:
    """Seed a random generator of torch, NumPy or Python in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.seed(seed >> 32)  # NumPy's RandomState takes only 32 bits.


class FixedOrder:
    """A sampler's first epoch, drawn once, because every validation must have the same batches."""

    def __init__(self, order: SampledOrder) -> None:
        self.size = order.size
        self.requests = list(order.epoch(Position()))

    def samples(self) -> int:
        return sum(len(request.indices) for request in self.requests)

    def batches_left(self, sample: int) -> int:
        return sum(request.position.sample >= sample for request in self.requests)

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        for request in self.requests:
            if request.position.sample >= position.sample:
                yield request._replace(share=share)


class SampledFeed(IndexedFeed):
    """Trains in a sampler's order. A resume draws the epoch's order again, and loads no earlier sample."""

    order: SampledOrder
    epoch_length = EpochLength.ESTIMATED  # A sampler's length may change from one epoch to the next.
    first_epoch_of_run: int | None = None

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        if self.first_epoch_of_run is None:
            self.first_epoch_of_run = start.epoch
        self.order.replay(range(self.first_epoch_of_run, start.epoch))
        yield from self.epoch_by_epoch(start, share)

    def snapshot(self) -> EpochDraw | None:
        return self.order.latest_draw

    def state_at(self, snapshot: EpochDraw | None) -> Any:
        latest = self.order.latest_draw
        if latest and (snapshot is None or snapshot.epoch != latest.epoch):
            state = latest.state_before  # A fetch that was cut short has drawn the next epoch already.
        else:
            state = self.order.sampler_state()
        draw = tuple(snapshot) if snapshot else None
        return {STATE_KEY: {"first": self.first_epoch_of_run, "drawn": draw, "state": state}}

    def load_state_dict(self, state: Any) -> None:
        if state and (stored := state.get(STATE_KEY)):
            self.first_epoch_of_run = stored["first"]
            self.order.latest_draw = EpochDraw(*stored["drawn"]) if stored["drawn"] else None
            self.order.load_sampler_state(stored["state"])
