"""Reading one pass over a stream, in batches."""

import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from concern.digests import digest
from concern.roles import Collator
from concern.seeding import CPU, seed_globals
from data.dataset_interface import length_if_known
from data.loading.contents import is_hugging_face_stream
from data.loading.fetcher import PLACEHOLDER_SAMPLE, one_thread, reraise_with_note
from data.loading.hugging_face import copy_stages
from data.loading.model_use import device_to_seed
from data.loading.sampler import Position, Share
from data.loading.thinning import collate_counting, may_drop_samples

log = logging.getLogger("labrig")

COMPARED_SAMPLES = 64  # Two reads of a stream are compared by the checksums of up to this many samples.


class StreamBatch(NamedTuple):
    """One batch of a stream, both as its samples and collated."""

    position: Position
    samples: list[Any]  # the global batch, for all ranks
    content: Any  # this rank's part of the samples, collated


def sample_digests(batch: StreamBatch | None, max_samples: int = COMPARED_SAMPLES) -> list[int]:
    """Return checksums of a batch's first samples, or [] without a batch.

    Checkpoints store these, so that a resume can verify that an iterable dataset is at the right position.
    """
    return [digest(sample) for sample in batch.samples[:max_samples]] if batch else []


def thorough_digests(batch: StreamBatch | None) -> list[int]:
    """Return checksums of a batch's first samples, to compare what different ranks or workers read.

    Unlike `sample_digests`, these also cover PIL pixels and the state of arbitrary objects. They must not be
    stored in checkpoints.
    """
    return [digest(sample, thorough=True) for sample in batch.samples[:COMPARED_SAMPLES]] if batch else []


@dataclass
class StreamReader:
    """Cuts an iterable dataset into batches. The global random generators are reseeded for each batch."""

    dataset: Any
    collate: Collator
    batch_size: int
    drop_last: bool
    seeds: tuple[int, str]  # the run's seed, and a label such as "train" or "validation"
    max_samples: float  # the most samples in one pass, or infinity
    is_part: bool = False  # whether this reads one worker's part of the stream, which may be empty
    # These replace `seeds` up to an epoch's first sample, if all parts must draw the same numbers first.
    opening_seeds: tuple[int, str] | None = None
    has_warned_of_length: bool = False

    @property
    def name(self) -> str:
        return type(self.dataset).__name__

    def read(self, start: Position, share: Share, replay: bool = False) -> Iterator[StreamBatch]:
        """Yield the iterable dataset's batches from `start` to the end of the epoch.

        With `replay`, the samples before `start` are read and discarded. Otherwise the dataset must already
        be at that position, for example after `load_state_dict`. `share` selects this rank's part of each
        batch.
        """
        epoch = start.epoch
        sample = 0 if replay else start.sample
        device = device_to_seed(self.dataset, self.collate)
        iterator = self.open(epoch, device)
        if self.opening_seeds and not sample:
            with one_thread():  # A generator runs none of its code before its first sample is requested.
                iterator = chain(self.next_samples(iterator, 0, 1), iterator)
        while sample < self.max_samples:
            is_replaying = sample < start.sample
            size = min(self.batch_size, start.sample - sample) if is_replaying else self.batch_size
            seed_globals(*self.seeds, "fetch", epoch, sample, device=device)
            with one_thread():
                samples = self.next_samples(iterator, sample, size)
                if not samples or (self.drop_last and len(samples) < size):
                    return
                is_skipped = is_replaying or all(item is None for item in samples)
                content = None if is_skipped else self.collate_share(samples, sample, share)
            if not is_skipped:
                yield StreamBatch(Position(epoch, sample), samples, content)
            sample += len(samples)

    def open(self, epoch: int, device: torch.device = CPU) -> Iterator[Any]:
        """Seed the global generators and that of `device` for `epoch`, and return the dataset's iterator."""
        source = copy_stages(self.dataset) if is_hugging_face_stream(self.dataset) else self.dataset
        seed_globals(*(self.opening_seeds or self.seeds), "open", epoch, device=device)
        try:
            with one_thread():
                iterator = iter(source)
        except Exception as error:
            reraise_with_note(f"starting epoch {epoch} of {self.name}", error)
        return refusing_early_end(iterator) if isinstance(iterator, map | filter) else iterator

    def next_samples(self, iterator: Iterator[Any], first: int, size: int) -> list[Any]:
        """Return the iterator's next `size` samples, or fewer if it ends.

        `first` is the offset of the first of them in the epoch, for error messages.
        """
        samples: list[Any] = []
        try:
            samples.extend(islice(iterator, size))  # This keeps the samples that came before an error.
        except Exception as error:
            reraise_with_note(f"loading sample {first + len(samples)} of {self.name}", error)
        if len(samples) < size and not self.is_part:
            self.warn_if_shorter_than_len(first + len(samples))
        return samples

    def collate_share(self, samples: list[Any], first: int, share: Share) -> Any:
        """Collate this rank's part of a global batch. `share` gives the rank and the world size.

        A rank whose part is empty collates the first sample as a placeholder. `first` is the batch's offset
        in the epoch, for error messages.
        """
        offsets = share.of(len(samples)) or PLACEHOLDER_SAMPLE
        try:
            if may_drop_samples(self.collate):
                return collate_counting(self.collate, samples[offsets.start : offsets.stop], lambda: samples)
            return self.collate(samples[offsets.start : offsets.stop])
        except Exception as error:
            reraise_with_note(
                f"collating samples {first + offsets[0]} to {first + offsets[-1]} of {self.name}", error
            )

    def warn_if_shorter_than_len(self, samples: int) -> None:
        """Warn, once, if an epoch ended after `samples` samples although the dataset's `len` is larger."""
        length = length_if_known(self.dataset)
        if length and 0 < samples < length and not self.has_warned_of_length:
            self.has_warned_of_length = True
            log.warning(
                f"{self.name} ended after {samples} samples, but its `len` is {length}; "
                f"check that loading sample {samples} does not raise StopIteration, or correct `__len__`"
            )


def refusing_early_end(iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield from a built-in `map` or `filter`, and fail if the mapped function raises StopIteration.

    Such a StopIteration looks like the end of the data, and would silently cut the epoch short. The traceback
    distinguishes the two: the real end comes from a `__next__` method, or from no Python frame at all.
    """
    try:
        while True:
            yield next(iterator)
    except StopIteration as error:
        # The first frame of the traceback is this function's own, so it is dropped.
        callees = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        if callees and "__next__" not in callees:
            raise RuntimeError("a mapped function raised StopIteration") from error
