"""Making one batch, with the same result in the main process as in any worker."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from concern.config.modules import import_file, loaded_files
from concern.roles import Collator
from concern.seeding import generator, seed_globals
from data.sampler import BatchRequest

# A batch with fewer samples than there are ranks leaves some ranks with none, but all must take the step.
# Those load the batch's first sample, and its loss gets zero weight.
PLACEHOLDER_SAMPLE = range(1)


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread, as workers do: the thread count changes how float sums round."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def default_collate(samples: list[Any]) -> Any:
    """torch's own. It is slow to recognise a plain tuple, the commonest sample, so that is split here."""
    if type(samples[0]) is tuple:
        return [torch.utils.data.default_collate(list(column)) for column in zip(*samples, strict=True)]
    return torch.utils.data.default_collate(samples)


@dataclass
class Fetcher:
    """Loads and collates the samples that a BatchRequest names."""

    dataset: Any
    collate: Collator
    seed: int
    split: str  # "train" or "validation": part of each seed, so that the two draw different numbers
    with_replacement: bool = False  # a sample may come twice in an epoch

    def __call__(self, request: BatchRequest) -> Any:
        places = request.share.of(len(request.indices)) or PLACEHOLDER_SAMPLE
        epoch, start = request.position.epoch, request.position.sample + places.start
        indices = request.indices[places.start : places.stop]
        dataset = self.dataset
        seed_globals(self.seed, self.split, "fetch", epoch, start)
        if not hasattr(dataset, "draw_sample"):
            return self.collate([dataset[index] for index in indices])
        if getattr(self.collate, "accepts_uint8", False) and hasattr(dataset, "draw_uint8_sample"):
            draw = dataset.draw_uint8_sample
        else:
            draw = dataset.draw_sample
        # A repeated sample should be augmented differently each time, so its place in the epoch seeds it.
        seed_keys = range(start, start + len(indices)) if self.with_replacement else indices
        rngs = (generator(self.seed, self.split, epoch, key) for key in seed_keys)
        return self.collate(list(map(draw, indices, rngs)))

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker must import the user's files before it can unpickle their classes.
        return unpickle_fetcher, (list(loaded_files),), vars(self)


def unpickle_fetcher(files: list[Path]) -> Fetcher:
    for file in files:
        if file.exists():
            import_file(file)
    return Fetcher.__new__(Fetcher)


def disable_opencv_threads() -> None:
    """OpenCV's own threads only compete with torch's and the workers, and do not survive a fork."""
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
