"""Making one batch, with the same result in the main process as in any worker."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NoReturn

import torch

from concern.config.modules import import_file, loaded_files
from concern.errors import InputError
from concern.roles import Collator
from concern.seeding import generator, seed_globals
from data.loading.contents import outermost_with
from data.loading.sampler import BatchRequest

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


def fail_while(doing: str, error: Exception) -> NoReturn:
    """Raise the user's error with its place in the data. A loop would take StopIteration for the end."""
    if isinstance(error, StopIteration):
        failure = RuntimeError(f"StopIteration was raised while {doing}")
        raise failure.with_traceback(error.__traceback__) from error  # which leads to the component
    if isinstance(error, InputError):  # shown without notes
        error.args = (f"{error}\n  while {doing}",)
    else:
        error.add_note(f"while {doing}")
    raise error


class EpochSetter:
    """Calls `set_epoch` on a dataset, or on those that it wraps, where there is one."""

    def __init__(self, dataset: Any, seeds: tuple[int, str]) -> None:
        self.datasets = outermost_with("set_epoch", dataset)
        self.seeds = seeds
        self.epoch: int | None = None

    def set(self, epoch: int) -> None:
        self.epoch = epoch
        for place, dataset in enumerate(self.datasets):
            seed_globals(*self.seeds, "set_epoch", epoch, place)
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
    split: str  # "train" or "validation": part of each seed, so that the two draw different numbers
    epochs: EpochSetter
    with_replacement: bool = False  # a sample may come twice in an epoch
    in_batches: bool = False  # through `__getitems__`

    def __call__(self, request: BatchRequest) -> Any:
        places = request.share.of(len(request.indices)) or PLACEHOLDER_SAMPLE
        epoch, start = request.position.epoch, request.position.sample + places.start
        indices = request.indices[places.start : places.stop]
        dataset = self.dataset
        seed_globals(self.seed, self.split, "fetch", epoch, start)
        samples: list[Any] = []
        try:
            if hasattr(dataset, "draw_sample"):
                self.draw_into(samples, indices, epoch, start)
            elif self.in_batches:
                return self.collate(dataset.__getitems__(indices))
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
        dataset = self.dataset
        if getattr(self.collate, "accepts_uint8", False) and hasattr(dataset, "draw_uint8_sample"):
            draw = dataset.draw_uint8_sample
        else:
            draw = dataset.draw_sample
        for place, index in enumerate(indices, start):
            # A repeated sample should be augmented differently each time, so its place in the epoch seeds it.
            key = place if self.with_replacement else index
            samples.append(draw(index, generator(self.seed, self.split, epoch, key)))

    def __reduce__(self) -> tuple[Any, ...]:
        return with_users_files(self)


def loads_in_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__`, which would not bypass a subclass's own `__getitem__`."""
    if hasattr(dataset, "draw_sample"):
        return False
    if type(dataset) is torch.utils.data.Subset:
        return loads_in_batches(dataset.dataset)
    for kind in type(dataset).__mro__:
        if vars(kind).keys() & {"__getitem__", "__getitems__"}:
            return callable(vars(kind).get("__getitems__"))
    return False


def with_users_files(instance: Any) -> tuple[Any, ...]:
    """A dataclass's `__reduce__`: a spawned worker must import the user's files before their classes.

    It reads all the bytes first, so that the main process, which writes them, never waits for their code.
    """
    return unpickle, (type(instance), list(loaded_files), bytes(ForkingPickler.dumps(vars(instance))))


def unpickle(kind: type, files: list[Path], fields: bytes) -> Any:
    for file in files:
        if file.exists():
            import_file(file)
    return kind(**pickle.loads(fields))


def disable_opencv_threads() -> None:
    """OpenCV's own threads only compete with torch's and the workers, and do not survive a fork."""
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
