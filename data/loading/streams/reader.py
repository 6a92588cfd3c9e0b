"""Reading one pass of an iterable dataset."""

import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from concern.roles import Collator
from concern.seeding import seed_globals
from data.loading.contents import is_hugging_face_stream
from data.loading.fetcher import PLACEHOLDER_SAMPLE, fail_while, one_thread
from data.loading.sampler import Position, Share

log = logging.getLogger("labrig")


class Read(NamedTuple):
    """One batch of a stream."""

    position: Position
    samples: list[Any]  # of all ranks
    content: Any  # this rank's, collated


@dataclass
class StreamReader:
    dataset: Any
    collate: Collator
    batch_size: int
    drop_last: bool
    seeds: tuple[int, str]
    limit: float  # the most samples in a pass
    is_part: bool = False  # whether this reads one worker's part, which may be empty
    told_short: bool = False

    @property
    def name(self) -> str:
        return type(self.dataset).__name__

    def read(self, start: Position, share: Share, replay: bool = False) -> Iterator[Read]:
        """The batches from `start` on. Without `replay`, the dataset is there already."""
        epoch, sample = start.epoch, 0 if replay else start.sample
        source = own_stages(self.dataset) if is_hugging_face_stream(self.dataset) else self.dataset
        seed_globals(*self.seeds, "open", epoch)
        try:
            with one_thread():
                iterator = iter(source)
        except Exception as error:
            fail_while(f"starting epoch {epoch} of {self.name}", error)
        if isinstance(iterator, map | filter):
            iterator = with_true_end(iterator)
        while sample < self.limit:
            replaying = sample < start.sample
            size = min(self.batch_size, start.sample - sample) if replaying else self.batch_size
            seed_globals(*self.seeds, "fetch", epoch, sample)
            with one_thread():
                samples = self.take(iterator, sample, size)
                if not samples or (self.drop_last and len(samples) < size):
                    return
                content = None if replaying else self.collate_share(samples, sample, share)
            if not replaying:
                yield Read(Position(epoch, sample), samples, content)
            sample += len(samples)

    def take(self, iterator: Iterator[Any], first: int, size: int) -> list[Any]:
        samples: list[Any] = []
        try:
            samples.extend(islice(iterator, size))  # keeps the samples that came before an error
        except Exception as error:
            fail_while(f"loading sample {first + len(samples)} of {self.name}", error)
        if len(samples) < size and not self.is_part:
            self.check_length(first + len(samples))
        return samples

    def collate_share(self, samples: list[Any], first: int, share: Share) -> Any:
        places = share.of(len(samples)) or PLACEHOLDER_SAMPLE
        try:
            return self.collate(samples[places.start : places.stop])
        except Exception as error:
            fail_while(f"collating samples {first + places[0]} to {first + places[-1]} of {self.name}", error)

    def check_length(self, given: int) -> None:
        if not self.told_short and hasattr(self.dataset, "__len__") and 0 < given < len(self.dataset):
            self.told_short = True
            log.warning(
                f"{self.name} ended after {given} samples, but its `len` is {len(self.dataset)}; "
                f"check that loading sample {given} does not raise StopIteration, or correct `__len__`"
            )


def with_true_end(iterator: Iterator[Any]) -> Iterator[Any]:
    """`map` and `filter` pass on a StopIteration from their function as if it were their source's."""
    try:
        while True:
            yield next(iterator)
    except StopIteration as error:
        callees = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        if callees and "__next__" not in callees:
            raise RuntimeError("a mapped function raised StopIteration") from error


def own_stages(stage: Any) -> Any:
    """A copy of a Hugging Face stream for one pass, without copying its data or the user's functions.

    Its stages keep their places in themselves, so two passes at once can disturb each other.
    """
    if type(stage) is list and stage and is_stage(stage[0]):
        return [own_stages(one) for one in stage]
    if not is_stage(stage):
        return stage
    own = object.__new__(type(stage))  # copy.copy would share the stream's __dict__
    vars(own).update({name: own_stages(value) for name, value in vars(stage).items()})
    return own


def is_stage(value: Any) -> bool:
    return hasattr(type(value), "__iter__") and type(value).__module__ == "datasets.iterable_dataset"
