"""Making one batch, with the same result in the main process as in any worker."""

import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NoReturn

import torch

from concern.config.modules import import_file, loaded_files
from concern.config.saved_code import SavedCode, installed_copies
from concern.errors import InputError
from concern.roles import Collator
from concern.seeding import CPU, generator, seed_globals
from data.dataset_interface import draws_collated_batches, draws_samples
from data.drawing import draw_function
from data.loading.collating import default_collate
from data.loading.contents import outermost_with_method
from data.loading.model_use import device_to_seed
from data.loading.sample_generators import sample_generators
from data.loading.sampler import BatchRequest
from data.loading.thinning import collate_counting

# A batch with fewer samples than there are ranks leaves some ranks with none, but all must take the step.
# Such a rank loads the batch's first sample, and its loss gets zero weight.
PLACEHOLDER_SAMPLE = range(1)
MAX_SPARE_SAMPLES = 1000


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread, as workers do, because the thread count changes how float sums round."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def reraise_with_note(activity: str, error: Exception) -> NoReturn:
    """Re-raise an error from the user's code, with a note such as "while loading sample 3 of Crops".

    `activity` is the text after "while". A StopIteration becomes a RuntimeError, because a loop would mistake
    it for the end of the data.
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
    """Calls `set_epoch` on a dataset or, if it has no such method, on the datasets that it wraps.

    `seeds` is the run's seed and "train" or "validation", from which the global random generators are seeded.
    """

    def __init__(self, dataset: Any, seeds: tuple[int, str]) -> None:
        """Find the datasets that have `set_epoch`. `seeds` is the run's seed and "train" or "validation"."""
        self.datasets = outermost_with_method("set_epoch", dataset)
        self.seeds = seeds
        self.epoch: int | None = None  # the epoch that was set last

    def set(self, epoch: int) -> None:
        """Call `set_epoch(epoch)` on each dataset that has the method.

        The global random generators are seeded first and torch runs on one thread, so the call has the same
        effect in the main process, in a worker and after a resume.
        """
        self.epoch = epoch
        for number, dataset in enumerate(self.datasets):
            seed_globals(*self.seeds, "set_epoch", epoch, number, device=device_to_seed(dataset))
            try:
                with one_thread():
                    dataset.set_epoch(epoch)
            except Exception as error:
                reraise_with_note(f"starting epoch {epoch} of {type(dataset).__name__}", error)


@dataclass
class Fetcher:
    """Loads and collates one batch of a map-style dataset, given its indices in a BatchRequest."""

    dataset: Any
    collate: Collator
    seed: int
    split: str  # "train" or "validation". It goes into each seed, so the two get different random numbers.
    epochs: EpochSetter
    with_replacement: bool = False  # whether a sample may come twice in an epoch
    in_batches: bool = False  # whether to load through the dataset's `__getitems__`
    device: torch.device = CPU  # Its generator is seeded too.
    may_be_thinned: bool = False  # whether the collate function may leave samples out

    def __call__(self, request: BatchRequest) -> Any:
        """Load and collate this rank's part of the requested batch.

        The global random generators are seeded from the batch's position, so the result is the same in any
        worker. An error names the samples that caused it.
        """
        offsets = request.share.of(len(request.indices)) or PLACEHOLDER_SAMPLE
        epoch, start = request.position.epoch, request.position.sample + offsets.start
        indices = request.indices[offsets.start : offsets.stop]
        dataset = self.dataset
        seed_globals(self.seed, self.split, "fetch", epoch, start, device=self.device)
        samples: list[Any] = []
        is_collated = self.collate is default_collate and draws_collated_batches(dataset)
        try:
            if is_collated:
                rngs = sample_generators((self.seed, self.split, epoch), self.seed_keys(indices, start))
                return dataset.draw_collated_batch(indices, rngs)
            if self.in_batches:
                return self.join(dataset.__getitems__(indices))
            if draws_samples(dataset):
                self.draw_into(samples, indices, epoch, start)
            else:
                for index in indices:
                    samples.append(dataset[index])
            content = self.join(samples)
        except Exception as error:
            name = type(dataset).__name__
            if is_collated or self.in_batches:
                reraise_with_note(
                    f"loading and collating samples {', '.join(map(str, indices))} of {name}", error
                )
            if len(samples) < len(indices):
                reraise_with_note(f"loading sample {indices[len(samples)]} of {name}", error)
            self.refuse_missing_samples(samples, indices)
            reraise_with_note(f"collating samples {', '.join(map(str, indices))} of {name}", error)
        if content is None:
            self.refuse_missing_samples(samples, indices)
        return content

    def join(self, samples: list[Any]) -> Any:
        """Return the collated samples, as a Thinned if the collate function has left some out."""
        if self.may_be_thinned and isinstance(samples, list):  # `__getitems__` may give a whole batch.
            return collate_counting(self.collate, samples, self.spare_samples)
        return self.collate(samples)

    def spare_samples(self) -> Iterator[Any]:
        """Yield samples from all over the dataset, for a batch that has none left."""
        size = len(self.dataset)
        for index in generator("spare").choice(size, min(size, MAX_SPARE_SAMPLES), replace=False).tolist():
            yield self.dataset.__getitems__([index])[0] if self.in_batches else self.dataset[index]

    def refuse_missing_samples(self, samples: list[Any], indices: list[int]) -> None:
        """Raise InputError if samples are None, as the reason why they have made no batch."""
        if missing := [str(index) for index, sample in zip(indices, samples, strict=True) if sample is None]:
            raise InputError(
                f"{type(self.dataset).__name__} gave None for the indices {', '.join(missing)}, so there is "
                "no batch; leave bad samples out of the dataset's list, or give the loader a `collect_fn` "
                "that drops them"
            )

    def draw_into(self, samples: list[Any], indices: list[int], epoch: int, start: int) -> None:
        """Load `indices` from a dataset that has `draw_sample`, giving each sample its own seeded generator.

        The results are appended to `samples`, so that after an error the caller can see which sample failed.
        `start` is the offset of the first sample within the epoch.
        """
        draw = draw_function(self.dataset, keeps_uint8=getattr(self.collate, "accepts_uint8", False))
        for index, key in zip(indices, self.seed_keys(indices, start), strict=True):
            samples.append(draw(index, generator(self.seed, self.split, epoch, key)))

    def seed_keys(self, indices: list[int], start: int) -> Sequence[int]:
        """Return the number that each sample's generator is seeded by, besides the seed and the epoch.

        That is the sample's index. A repeated sample should be augmented differently each time, so where
        samples may repeat, it is the position in the epoch, counted from `start`.
        """
        return range(start, start + len(indices)) if self.with_replacement else indices

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_users_files(self)


def reduce_with_users_files(instance: Any) -> tuple[Any, ...]:
    """Implement `__reduce__` for a dataclass that is sent to a spawned worker.

    The fields may refer to classes in the user's Python files, so the worker imports those files before it
    unpickles the fields. The fields are sent as one block of bytes. The worker thus empties the pipe before
    it runs any user code, and the main process never blocks on the pipe while that code runs.
    """
    fields = bytes(ForkingPickler.dumps(vars(instance)))
    return unpickle_after_importing, (
        type(instance),
        {file: module.__name__ for file, module in loaded_files.items()},
        list(installed_copies.values()),
        fields,
    )


def unpickle_after_importing(
    dataclass_type: type, files: dict[Path, str], copies: list[SavedCode], fields: bytes
) -> Any:
    """Import the user's files in a worker, and then rebuild the dataclass that the main process sent.

    `files` has the name of each file's module in the main process, by which the fields refer to it. Here it
    may get another, since of two files with one name, only one can have it. `copies` are the runs' saved
    code that the main process has imported.
    """
    import_errors = []
    for file, name in files.items():
        try:
            sys.modules[name] = import_file(file)
        except Exception as error:  # A file of an earlier experiment may since have been deleted or edited.
            import_errors.append(error)
    for saved_code in copies:
        saved_code.install()
    try:
        return dataclass_type(**pickle.loads(fields))
    except Exception as error:
        if import_errors:
            raise import_errors[-1] from error
        raise


def disable_opencv_threads() -> None:
    """Turn off OpenCV's thread pool, if OpenCV has been imported.

    Its threads only compete with torch's threads and with the workers, and they do not survive a fork.
    """
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
