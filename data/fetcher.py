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
from data.sampler import Ticket

# A process with no share of a short batch still has to take the step. It takes this sample, with no weight.
STAND_IN = range(1)


@contextmanager
def one_thread() -> Iterator[None]:
    """Workers have one thread, and the number of threads changes sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass
class Fetcher:
    dataset: Any
    collate: Collator
    seed: int
    stream: str  # training and validation draw from different ones
    repeats: bool = False  # a sample may come twice in an epoch, and should not look the same

    def __call__(self, ticket: Ticket) -> Any:
        places = ticket.share.of(len(ticket.indices)) or STAND_IN
        epoch, start = ticket.position.epoch, ticket.position.sample + places.start
        indices = ticket.indices[places.start : places.stop]
        dataset = self.dataset
        seed_globals(self.seed, self.stream, "fetch", epoch, start)
        if hasattr(dataset, "draw_sample"):
            narrow = getattr(self.collate, "takes_narrow", False) and hasattr(dataset, "draw_narrow")
            draw = dataset.draw_narrow if narrow else dataset.draw_sample
            turns = range(start, start + len(indices)) if self.repeats else indices
            rngs = (generator(self.seed, self.stream, epoch, turn) for turn in turns)
            return self.collate(list(map(draw, indices, rngs)))
        return self.collate([dataset[index] for index in indices])

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker must import the user's files before it can unpickle their classes.
        return after_importing, (list(loaded_files),), vars(self)


def after_importing(files: list[Path]) -> Fetcher:
    for file in files:
        if file.exists():
            import_file(file)
    return Fetcher.__new__(Fetcher)


def calm_opencv() -> None:
    """OpenCV's own threads only compete with torch's and the workers, and do not survive a fork."""
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
