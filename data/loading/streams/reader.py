"""Reading one pass over a stream, in batches."""

import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from concern.digests import digest
from concern.roles import Collator
from concern.seeding import seed_globals
from data.dataset_interface import length_if_known
from data.loading.contents import is_hugging_face_stream
from data.loading.fetcher import PLACEHOLDER_SAMPLE, fail_while, one_thread
from data.loading.hugging_face import copy_stages
from data.loading.sampler import Position, Share

log = logging.getLogger("labrig")

COMPARED_SAMPLES = 64


class StreamBatch(NamedTuple):
    """One batch of a stream, both as its samples and collated."""

    position: Position
    samples: list[Any]  # those of all processes
    content: Any  # this process's share, collated


def sample_digests(batch: StreamBatch | None, max_samples: int = COMPARED_SAMPLES) -> list[int]:
    """Return a digest for each of a batch's first samples, as a checkpoint holds them."""
    return [digest(sample) for sample in batch.samples[:max_samples]] if batch else []


def thorough_digests(batch: StreamBatch | None) -> list[int]:
    """Return digests of a batch's first samples that also cover pixels and objects. They are never stored."""
    return [digest(sample, thorough=True) for sample in batch.samples[:COMPARED_SAMPLES]] if batch else []


@dataclass
class StreamReader:
    """Cuts a stream into batches, and seeds the global generators for each from its position."""

    dataset: Any
    collate: Collator
    batch_size: int
    drop_last: bool
    seeds: tuple[int, str]
    max_samples: float  # in one pass
    is_part: bool = False  # whether this reads one worker's part of the stream, which may be empty
    has_warned_of_length: bool = False

    @property
    def name(self) -> str:
        return type(self.dataset).__name__

    def read(self, start: Position, share: Share, replay: bool = False) -> Iterator[StreamBatch]:
        """Yield the batches from `start` to the end of the pass.

        With `replay`, the samples before `start` are read and dropped. Otherwise the dataset is there
        already.
        """
        epoch = start.epoch
        sample = 0 if replay else start.sample
        iterator = self.open(epoch)
        while sample < self.max_samples:
            is_replaying = sample < start.sample
            size = min(self.batch_size, start.sample - sample) if is_replaying else self.batch_size
            seed_globals(*self.seeds, "fetch", epoch, sample)
            with one_thread():
                samples = self.take(iterator, sample, size)
                if not samples or (self.drop_last and len(samples) < size):
                    return
                content = None if is_replaying else self.collate_share(samples, sample, share)
            if not is_replaying:
                yield StreamBatch(Position(epoch, sample), samples, content)
            sample += len(samples)

    def open(self, epoch: int) -> Iterator[Any]:
        """Return a new iterator over the dataset's samples."""
        source = copy_stages(self.dataset) if is_hugging_face_stream(self.dataset) else self.dataset
        seed_globals(*self.seeds, "open", epoch)
        try:
            with one_thread():
                iterator = iter(source)
        except Exception as error:
            fail_while(f"starting epoch {epoch} of {self.name}", error)
        return refusing_early_end(iterator) if isinstance(iterator, map | filter) else iterator

    def take(self, iterator: Iterator[Any], first: int, size: int) -> list[Any]:
        """Return the next `size` samples, or fewer at the end. `first` is their position, for messages."""
        samples: list[Any] = []
        try:
            samples.extend(islice(iterator, size))  # This keeps the samples that came before an error.
        except Exception as error:
            fail_while(f"loading sample {first + len(samples)} of {self.name}", error)
        if len(samples) < size and not self.is_part:
            self.warn_if_shorter_than_len(first + len(samples))
        return samples

    def collate_share(self, samples: list[Any], first: int, share: Share) -> Any:
        """Collate this process's share of a batch's samples. `first` is their position, for messages."""
        offsets = share.of(len(samples)) or PLACEHOLDER_SAMPLE
        try:
            return self.collate(samples[offsets.start : offsets.stop])
        except Exception as error:
            fail_while(
                f"collating samples {first + offsets[0]} to {first + offsets[-1]} of {self.name}", error
            )

    def warn_if_shorter_than_len(self, samples: int) -> None:
        """Warn, once, if a pass ended after fewer samples than the stream's `__len__` says."""
        length = length_if_known(self.dataset)
        if length and 0 < samples < length and not self.has_warned_of_length:
            self.has_warned_of_length = True
            log.warning(
                f"{self.name} ended after {samples} samples, but its `len` is {length}; "
                f"check that loading sample {samples} does not raise StopIteration, or correct `__len__`"
            )


def refusing_early_end(iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield the items of a `map` or a `filter`, and raise a RuntimeError if its function ended it.

    Both pass on a StopIteration from their function as if their source had run out. The traceback tells the
    two apart, since a source's own StopIteration comes from a `__next__` or from no Python code at all.
    """
    try:
        while True:
            yield next(iterator)
    except StopIteration as error:
        callees = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        if callees and "__next__" not in callees:
            raise RuntimeError("a mapped function raised StopIteration") from error
