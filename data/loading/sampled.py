"""The feed (source of batches) for a dataset whose order comes from a `sampler` or a `batch_sampler`."""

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
from data.loading.contents import reachable_objects
from data.loading.feeds import Batch, EpochLength, Peers
from data.loading.fetcher import one_thread, reraise_with_note
from data.loading.indexed import IndexedFeed
from data.loading.sampler import BatchRequest, Position, Share

log = logging.getLogger("labrig")

STATE_KEY = "labrig.sampler"  # under which a checkpoint holds this feed's state
DRAWN_AT_ONCE = 4096  # A sampler without a length may never end, so it is read in chunks of this size.


def build_sampler(sampler: Any, dataset: Any, seed: int, training: bool) -> Any:
    """Finish constructing a sampler from the experiment file, and return it.

    If `sampler` is a `functools.partial`, the arguments that it lacks are filled in: the dataset, a seed,
    `shuffle` and so on. Raise an InputError if the sampler shards by rank (`num_replicas` above 1), because
    labrig splits each batch among the ranks itself. `training` is the value that a missing `shuffle` gets.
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
    """What a resume needs to regenerate a sampler's order for one epoch, and to verify the result."""

    epoch: int
    state_before: Any  # the sampler's `state_dict` before the epoch, if it has one
    digest: int  # a checksum of the first chunk of indices


@dataclass
class SampledOrder:
    """The order of samples that a torch-style sampler gives.

    The sampler always runs in the main process, with seeded random generators, so the order is reproducible.
    """

    sampler: Any
    dataset: Any
    batch_size: int | None  # None if the sampler gives whole batches
    drop_last: bool
    seeds: tuple[int, str]
    max_batches: int | None
    peers: Peers

    def __post_init__(self) -> None:
        """Record the sampler's name and length, and whether it has a `state_dict`."""
        self.name = type(self.sampler).__name__
        self.size = len(self.dataset)
        self.is_stateful = has_state(self.sampler)
        self.latest_draw: EpochDraw | None = None  # A resume restores this from the checkpoint.
        seed_globals(*self.seeds, "sampler")  # The sampler's `__len__` may draw random numbers.
        self.length = length_if_known(self.sampler)

    def samples(self) -> int | None:
        """Return the number of samples in an epoch, or None if the sampler has no length.

        For a batch sampler this is an estimate: torch's BatchSampler is assumed to give only full batches,
        and any other to cover the dataset once.
        """
        if self.length is None:
            return None
        if self.batch_size:
            return min(self.length, (self.batches_left(0) or 0) * self.batch_size)
        batch_size = getattr(self.sampler, "batch_size", None)
        if isinstance(self.sampler, torch.utils.data.BatchSampler) and batch_size:
            return self.length * batch_size
        return self.size

    def batches_left(self, sample: int) -> int | None:
        """Return the number of batches in an epoch, if `sample`, the offset within the epoch, is 0.

        Return None, for unknown, at any later offset or if the sampler has no length.
        """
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
        """Run the sampler for one epoch, and return the requests for its batches from `position` on.

        When a run resumes within this epoch, the sampler is rewound to its state at the start of the epoch,
        and a warning is logged if it then gives a different order. Raise an InputError if the order differs
        between ranks. `share` says which rank's part of each batch to load.
        """
        epoch, current_state = position.epoch, self.sampler_state()
        earlier = self.start_epoch(epoch)
        chunks = self.draw(epoch)
        first_chunk = next(chunks, [])
        digest = zlib.crc32(repr(first_chunk).encode())
        self.latest_draw = EpochDraw(epoch, earlier.state_before if earlier else current_state, digest)
        if earlier and self.length is not None:
            self.load_sampler_state(current_state)  # A hook may have changed it since the earlier draw.
        self.check_order(digest, earlier)
        return self.requests(chain(first_chunk, chain.from_iterable(chunks)), position, share)

    def start_epoch(self, epoch: int) -> EpochDraw | None:
        """Seed the sampler for an epoch. If a resumed run has begun it, rewind, and return that draw."""
        earlier = self.latest_draw if self.latest_draw and self.latest_draw.epoch == epoch else None
        if earlier:
            self.load_sampler_state(earlier.state_before)
        self.seed_epoch(epoch)
        return earlier

    def check_order(self, digest: int, earlier: EpochDraw | None) -> None:
        """Compare the checksum of the drawn indices with that before a resume, and with the other ranks'."""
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

    def replay(self, epochs: range) -> None:
        """On resume, run the sampler through the finished `epochs` again, to rebuild its internal state.

        This is needed for a sampler that has no `state_dict` but changes as it is iterated, for example by
        counting epochs. The replay stops after an epoch that changed nothing but random generators, since
        those are reseeded for every epoch anyway.
        """
        if self.is_stateful:
            return
        for epoch in epochs:
            self.seed_epoch(epoch)
            before = DatasetSnapshot(self.sampler, thorough=True)
            deque(self.draw(epoch), maxlen=0)  # This exhausts the iterator and discards the indices.
            if all(
                change.kind == "generator" for change in before.changes() + before.changes_in_large_parts()
            ):
                return

    def seed_epoch(self, epoch: int) -> None:
        """Seed the global random generators and the sampler's own, and call the sampler's `set_epoch`.

        A generator that the sampler shares with the dataset is left alone.
        """
        seed_globals(*self.seeds, "sampler", epoch)
        ids_in_dataset = {id(value) for _, value in reachable_objects(self.dataset)}
        for path, value in reachable_objects(self.sampler):
            if (
                isinstance(value, GENERATOR_TYPES)
                and value not in GLOBAL_GENERATORS
                and id(value) not in ids_in_dataset
            ):
                reseed(value, derive_seed(*self.seeds, path, epoch))
        inner: Any = getattr(self.sampler, "sampler", None)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        elif hasattr(inner, "set_epoch"):  # torch's BatchSampler does not pass the call on.
            inner.set_epoch(epoch)

    def draw(self, epoch: int) -> Iterator[list[Any]]:
        """Iterate over the sampler for one epoch, and yield its output in chunks (lists).

        A sampler that has a length is read in one chunk, so that no later training step can change the order.
        One without a length may be endless, so it is read a chunk at a time, with new seeds for each.
        """
        items = chain.from_iterable([self.sampler])  # This calls `iter` only once the generators are seeded.
        chunk_size = DRAWN_AT_ONCE if self.length is None else None
        for number in count():
            seed_globals(*self.seeds, "sampler", epoch, number)
            chunk = self.next_items(items, chunk_size, epoch)
            if not chunk:
                return
            yield chunk

    def next_items(self, items: Iterator[Any], size: int | None, epoch: int) -> list[Any]:
        """Return the sampler's next `size` items, or all that are left if `size` is None."""
        try:
            with one_thread():
                return list(map(as_python_value, islice(items, size)))
        except Exception as error:
            reraise_with_note(f"drawing epoch {epoch} from {self.name}", error)

    def requests(self, items: Iterator[Any], start: Position, share: Share) -> Iterator[BatchRequest]:
        """Turn `items`, the sampler's output for an epoch, into a request for each batch from `start` on.

        `share` says which rank's part of each batch to load. Raise an InputError if the epoch has no batch.
        """
        sample = start.sample
        batches = islice(self.batches(items, sample), self.max_batches)
        for indices, next_indices in pairwise(chain(batches, [[]])):
            is_last = not next_indices
            yield BatchRequest(Position(start.epoch, sample), indices, is_last, share)
            sample += len(indices)
        if not sample:
            raise self.empty_epoch_error(start.epoch)

    def empty_epoch_error(self, epoch: int) -> InputError:
        fix = "lower `batch_size`, or set `drop_last: false`" if self.batch_size else "check its arguments"
        return InputError(f"{self.name} gave no batch in epoch {epoch}; {fix}")

    def batches(self, items: Iterator[Any], skipped: int) -> Iterator[list[Any]]:
        """Yield the indices of each batch, leaving out the first `skipped` samples, as a resume needs.

        `items` are single indices from a `sampler`, which are grouped here, or lists from a `batch_sampler`.
        """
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
    """Convert a sampler's index, or list of indices, from tensors or NumPy values to Python numbers."""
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
    """The order of a sampler's epoch 0, stored so that every validation gets the same batches."""

    def __init__(self, order: SampledOrder) -> None:
        """Draw the batches of epoch 0 from `order` once, so that every validation can reuse them."""
        self.size = order.size
        self.requests = list(order.epoch(Position()))

    def samples(self) -> int:
        return sum(len(request.indices) for request in self.requests)

    def batches_left(self, sample: int) -> int:
        """Return how many batches an epoch has left after its first `sample` samples."""
        return sum(request.position.sample >= sample for request in self.requests)

    def epoch(self, position: Position, share: Share = Share()) -> Iterator[BatchRequest]:
        """Yield the stored batch requests from `position` on, for the rank that `share` names."""
        for request in self.requests:
            if request.position.sample >= position.sample:
                yield request._replace(share=share)


class SampledFeed(IndexedFeed):
    """Supplies training batches in the order of a `sampler` or a `batch_sampler`.

    A resume runs the sampler again and skips the indices already trained on, without loading those samples.
    """

    order: SampledOrder
    epoch_length = EpochLength.ESTIMATED  # A sampler's length may change from one epoch to the next.
    first_epoch_of_run: int | None = None

    def all_epochs(self, start: Position, share: Share = Share(), by_epoch: bool = False) -> Iterator[Batch]:
        """Yield training batches from `start` on, without end. `share` selects this rank's part of each.

        After a resume, a sampler without a `state_dict` may first be run through the earlier epochs again.
        `by_epoch` is ignored, since this feed never prefetches across the end of an epoch.
        """
        self.replay_before(start.epoch)
        yield from self.epoch_by_epoch(start, share)

    def replay_before(self, epoch: int) -> None:
        """Run the sampler through the run's epochs before `epoch`."""
        if self.first_epoch_of_run is None:
            self.first_epoch_of_run = epoch
        self.order.replay(range(self.first_epoch_of_run, epoch))

    def snapshot(self) -> EpochDraw | None:
        return self.order.latest_draw

    def state_at(self, snapshot: EpochDraw | None) -> Any:
        """Return the sampler's state for a checkpoint.

        `snapshot` records the epoch's order as of the last training step. It is saved too, so that a resume
        can regenerate that order.
        """
        latest = self.order.latest_draw
        if latest and (snapshot is None or snapshot.epoch != latest.epoch):
            state = latest.state_before  # An interrupted fetch has already sampled the next epoch.
        else:
            state = self.order.sampler_state()
        draw = tuple(snapshot) if snapshot else None
        return {STATE_KEY: {"first": self.first_epoch_of_run, "drawn": draw, "state": state}}

    def load_state_dict(self, state: Any) -> None:
        """Restore the sampler's state from a checkpoint. A state without a sampler's entry is ignored."""
        if state and (stored := state.get(STATE_KEY)):
            self.first_epoch_of_run = stored["first"]
            self.order.latest_draw = EpochDraw(*stored["drawn"]) if stored["drawn"] else None
            self.order.load_sampler_state(stored["state"])
