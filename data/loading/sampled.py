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
from data.loading.contents import contents
from data.loading.feeds import Batch, IndexedFeed, Peers
from data.loading.fetcher import fail_while, one_thread
from data.loading.sampler import BatchRequest, Position, Share
from data.loading.watch import GENERATORS, GLOBAL_GENERATORS, Watch

log = logging.getLogger("labrig")

LAYOUT = "labrig.sampler"
DRAWN_AT_ONCE = 4096  # from a sampler without a length, which may never end


def completed(sampler: Any, dataset: Any, seed: int, training: bool) -> Any:
    """Builds a sampler that the file left without its dataset. It is to order all processes' samples."""
    if isinstance(sampler, functools.partial):
        offered = {"data_source": dataset, "dataset": dataset, "num_replicas": 1, "rank": 0}
        offered |= {"seed": seed % 2**31, "shuffle": training}
        wanted = inspect.signature(sampler.func).parameters.keys() - sampler.keywords.keys()
        seed_globals(seed, "build", "sampler")
        sampler = sampler(**{name: value for name, value in offered.items() if name in wanted})
    for one in (sampler, getattr(sampler, "sampler", None)):
        if (parts := getattr(one, "num_replicas", None) or 1) > 1:
            raise InputError(
                f"{type(one).__name__} gives one of {parts} parts, but labrig splits each batch "
                "among the processes itself; give it `num_replicas: 1` and `rank: 0`"
            )
    return sampler


class Drawn(NamedTuple):
    """What is needed to draw an epoch's order again."""

    epoch: int
    state_before: Any
    digest: int


@dataclass
class SampledOrder:
    """Each epoch's order is drawn in the main process, from seeded generators."""

    sampler: Any
    dataset: Any
    batch_size: int | None  # None if the sampler gives whole batches
    drop_last: bool
    seeds: tuple[int, str]
    max_batches: int | None
    peers: Peers

    def __post_init__(self) -> None:
        sampler = self.sampler
        self.name, self.size = type(sampler).__name__, len(self.dataset)
        self.is_stateful = hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
        self.drawn: Drawn | None = None  # of the latest epoch, which may be a checkpoint's
        seed_globals(*self.seeds, "sampler")
        try:
            self.length: int | None = len(sampler)
        except (TypeError, NotImplementedError):
            self.length = None

    def samples(self) -> int | None:
        if self.length is None:
            return None
        if self.batch_size:
            return min(self.length, (self.batches_left(0) or 0) * self.batch_size)
        size = getattr(self.sampler, "batch_size", None)
        return (
            self.length * size
            if isinstance(self.sampler, torch.utils.data.BatchSampler) and size
            else self.size
        )

    def batches_left(self, sample: int) -> int | None:
        """Known only for a whole epoch."""
        if self.length is None or sample:
            return None
        size = self.batch_size or 1
        batches = self.length // size if self.drop_last else math.ceil(self.length / size)
        return min(batches, self.max_batches or batches)

    def state(self) -> Any:
        return copy.deepcopy(self.sampler.state_dict()) if self.is_stateful else None

    def load(self, state: Any) -> None:
        if self.is_stateful and state is not None:
            self.sampler.load_state_dict(copy.deepcopy(state))

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        epoch, latest = position.epoch, self.state()
        saved = self.drawn if self.drawn and self.drawn.epoch == epoch else None
        if saved:
            self.load(saved.state_before)
        self.set_epoch(epoch)
        portions = self.draw(epoch)
        first = next(portions, [])
        self.drawn = Drawn(epoch, saved.state_before if saved else latest, zlib.crc32(repr(first).encode()))
        if saved and self.length is not None:
            self.load(latest)  # which a hook may have changed since that draw
        if saved and saved.digest != self.drawn.digest:
            log.warning(
                f"{self.name} does not give the order that it gave before the stop, so this run differs from "
                "a straight one; unless it or its data was changed, keep all it needs in a `state_dict`"
            )
        if len(set(self.peers.all_gather(self.drawn.digest))) > 1:
            raise InputError(
                f"{self.name} gives each process another order, but labrig splits each batch among them "
                "itself; make it give all the samples, and draw from the global generators"
            )
        return self.requests(chain(first, chain.from_iterable(portions)), position, share)

    def replay(self, epochs: range) -> None:
        """A sampler without a state may change as it draws, as by counting the epochs itself."""
        for epoch in () if self.is_stateful else epochs:
            self.set_epoch(epoch)
            watch = Watch(self.sampler, thorough=True)
            deque(self.draw(epoch), maxlen=0)
            if all(one.kind == "generator" for one in watch.changes() + watch.changes_in_large_parts()):
                return

    def set_epoch(self, epoch: int) -> None:
        seed_globals(*self.seeds, "sampler", epoch)
        of_dataset = {id(one) for _, one in contents(self.dataset)}
        for path, part in contents(self.sampler):
            if isinstance(part, GENERATORS) and part not in GLOBAL_GENERATORS and id(part) not in of_dataset:
                reseed(part, derive_seed(*self.seeds, path, epoch))
        inner = getattr(self.sampler, "sampler", None)  # torch's BatchSampler does not pass it on
        keepers: list[Any] = [one for one in (self.sampler, inner) if hasattr(one, "set_epoch")]
        if keepers:
            keepers[0].set_epoch(epoch)

    def draw(self, epoch: int) -> Iterator[list[Any]]:
        """What the sampler gives: in one list if it has a length, so that no later step can change it."""
        items = chain.from_iterable([self.sampler])
        for turn in count():
            seed_globals(*self.seeds, "sampler", epoch, turn)
            try:
                with one_thread():
                    drawn = list(map(plain, islice(items, DRAWN_AT_ONCE if self.length is None else None)))
            except Exception as error:
                fail_while(f"drawing epoch {epoch} from {self.name}", error)
            if not drawn:
                return
            yield drawn

    def requests(self, items: Iterator[Any], start: Position, share: Share) -> Iterator[BatchRequest]:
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


def plain(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(plain, item))
    return item.tolist() if hasattr(item, "tolist") else item


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if isinstance(generator, random.Random) else seed >> 32)


class DrawnOnce:
    """For validation, whose every pass must have the same batches."""

    def __init__(self, order: SampledOrder) -> None:
        self.size, self.requests = order.size, list(order.epoch(Position()))

    def samples(self) -> int:
        return sum(len(request.indices) for request in self.requests)

    def batches_left(self, sample: int) -> int:
        return sum(request.position.sample >= sample for request in self.requests)

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        return (one._replace(share=share) for one in self.requests if one.position.sample >= position.sample)


class SampledFeed(IndexedFeed):
    """For training. A resume draws the epoch's order again, and loads no earlier sample."""

    sampler: SampledOrder
    has_exact_length = False  # a sampler's length may change from one epoch to the next
    first: int | None = None  # the run's first epoch

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        return self.epoch_by_epoch(start, share)

    def epoch_by_epoch(self, start: Position, share: Share) -> Iterator[Batch]:
        if self.first is None:
            self.first = start.epoch
        self.sampler.replay(range(self.first, start.epoch))
        yield from super().epoch_by_epoch(start, share)

    def bookmark(self) -> Drawn | None:
        return self.sampler.drawn

    def state_at(self, bookmark: Drawn | None) -> Any:
        drawn = self.sampler.drawn
        # A fetch that was cut short may have drawn the next epoch.
        state = (
            drawn.state_before
            if drawn and drawn.epoch != (bookmark and bookmark.epoch)
            else self.sampler.state()
        )
        return {LAYOUT: {"first": self.first, "drawn": bookmark and tuple(bookmark), "state": state}}

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, dict) and (stored := state.get(LAYOUT)):
            self.first, self.sampler.drawn = stored["first"], stored["drawn"] and Drawn(*stored["drawn"])
            self.sampler.load(stored["state"])
