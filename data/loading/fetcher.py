"""Making one batch, with the same result in the main process as in any worker."""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from concern.config.modules import import_file, loaded_files
from concern.errors import InputError
from concern.roles import Collator
from concern.seeding import generator, seed_globals
from data.dataset_interface import draws_samples, draws_uint8_samples
from data.loading.contents import outermost_with
from data.loading.sampler import BatchRequest

# A batch with fewer samples than there are processes leaves some with none, but all must take the step.
# Such a process loads the batch's first sample, and its loss gets zero weight.
PLACEHOLDER_SAMPLE = range(1)


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread, as workers do, because the thread count changes how float sums round."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def default_collate(samples: list[Any]) -> Any:
    """Collate as torch does, with a shortcut for tuples, which are the commonest samples."""
    if type(samples[0]) is tuple:
        return [collate_field(column) for column in zip(*samples, strict=True)]
    return torch.utils.data.default_collate(samples)


def collate_field(values: tuple[Any, ...]) -> Any:
    """Collate one field of the samples. torch is slow to recognise plain tensors, so those are stacked here.

    In a worker that is left to torch, which stacks them straight into shared memory.
    """
    first = values[0]
    is_plain_tensor = type(first) is torch.Tensor and first.layout is torch.strided and not first.is_nested
    if is_plain_tensor and torch.utils.data.get_worker_info() is None:
        return torch.stack(values)
    return torch.utils.data.default_collate(list(values))


def fail_while(activity: str, error: Exception) -> NoReturn:
    """Raise an error of the user's code again, with a note of what was being loaded.

    A StopIteration becomes a RuntimeError, because a loop would take it for the end of the data.
    """
    if isinstance(error, StopIteration):
        failure = RuntimeError(f"StopIteration was raised while {activity}")
        # The original traceback leads to the user's component.
        raise failure.with_traceback(error.__traceback__) from error
    if isinstance(error, InputError):  # An InputError is shown without its notes.
        error.args = (f"{error}\n  while {activity}",)
    else:
        error.add_note(f"while {activity}")
    raise error


class EpochSetter:
    """Calls `set_epoch` on a dataset, or else on the datasets that it wraps, with the generators seeded."""

    def __init__(self, dataset: Any, seeds: tuple[int, str]) -> None:
        self.datasets = outermost_with("set_epoch", dataset)
        self.seeds = seeds
        self.epoch: int | None = None  # the one that was set last

    def set(self, epoch: int) -> None:
        self.epoch = epoch
        for number, dataset in enumerate(self.datasets):
            seed_globals(*self.seeds, "set_epoch", epoch, number)
            try:
                with one_thread():
                    dataset.set_epoch(epoch)
            except Exception as error:
                fail_while(f"starting epoch {epoch} of {type(dataset).__name__}", error)


@dataclass
class Fetcher:
    """Loads and collates the samples that a BatchRequest names."""

    dataset: Any
    collate: Collator
    seed: int
    split: str  # "train" or "validation". It is a part of each seed, so that the two draw different numbers.
    epochs: EpochSetter
    with_replacement: bool = False  # whether a sample may come twice in an epoch
    in_batches: bool = False  # whether to load through the dataset's `__getitems__`

    def __call__(self, request: BatchRequest) -> Any:
        """Return this process's share of the batch, collated. An error names the samples that caused it."""
        offsets = request.share.of(len(request.indices)) or PLACEHOLDER_SAMPLE
        epoch, start = request.position.epoch, request.position.sample + offsets.start
        indices = request.indices[offsets.start : offsets.stop]
        dataset = self.dataset
        seed_globals(self.seed, self.split, "fetch", epoch, start)
        samples: list[Any] = []
        try:
            if self.in_batches:
                return self.collate(dataset.__getitems__(indices))
            if draws_samples(dataset):
                self.draw_into(samples, indices, epoch, start)
            else:
                for index in indices:
                    samples.append(dataset[index])
            return self.collate(samples)
        except Exception as error:
            name = type(dataset).__name__
            if self.in_batches:
                fail_while(f"loading and collating samples {', '.join(map(str, indices))} of {name}", error)
            if len(samples) < len(indices):
                fail_while(f"loading sample {indices[len(samples)]} of {name}", error)
            fail_while(f"collating samples {', '.join(map(str, indices))} of {name}", error)

    def draw_into(self, samples: list[Any], indices: list[int], epoch: int, start: int) -> None:
        """Append the samples at these indices to `samples`, each drawn with a random generator of its own.

        `start` is the position of the first of them in the epoch.
        """
        draw: Callable[[int, np.random.Generator], Any] = self.dataset.draw_sample
        if getattr(self.collate, "accepts_uint8", False) and draws_uint8_samples(self.dataset):
            draw = self.dataset.draw_uint8_sample
        for position, index in enumerate(indices, start):
            # A sample that comes twice should be augmented differently each time, so its position seeds it.
            key = position if self.with_replacement else index
            samples.append(draw(index, generator(self.seed, self.split, epoch, key)))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_users_files(self)


def reduce_with_users_files(instance: Any) -> tuple[Any, ...]:
    """Return a dataclass's `__reduce__`, by which a spawned worker imports the user's files before
    unpickling.

    The fields travel as one block of bytes. The worker thus reads them all before it runs the user's code,
    and the main process, which writes them, never waits for that code.
    """
    fields = bytes(ForkingPickler.dumps(vars(instance)))
    return unpickle_after_importing, (type(instance), list(loaded_files), fields)


def unpickle_after_importing(dataclass_type: type, files: list[Path], fields: bytes) -> Any:
    """Import the user's files in a worker, and then rebuild the dataclass that the main process sent."""
    for file in files:
        if file.exists():
            import_file(file)
    return dataclass_type(**pickle.loads(fields))


def disable_opencv_threads() -> None:
    """Turn OpenCV's threads off.

    They only compete with torch's and the workers, and do not survive a fork.
    """
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
