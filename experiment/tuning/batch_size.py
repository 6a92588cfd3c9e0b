"""Finding the largest batch that fits in memory.

Each size is tried in a subprocess, since the system may kill a process that runs out of memory.
"""

from collections.abc import Callable, Sized
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from concern.errors import InputError, RunError
from concern.stdio import print_message
from experiment.config import ExperimentConfig
from experiment.training.loop import TrainingLoop
from experiment.tuning.dry_run import dry_run, fetch_batches, take_step
from experiment.tuning.memory import MemoryMonitor, limit_to_free_memory
from experiment.workflows.throwaway import call_in_new_process
from experiment.workflows.train_setup import Setup

BATCH_SIZE_PATH = "train.data_loader.batch_size"
STEPS_PER_SIZE = 3  # The optimizer's state takes memory only from the second step on.
MAX_BATCH_SIZE = 2**16
BISECTION_TOLERANCE = 1.1  # The bisection ends when its upper bound is within this factor of its lower bound.
SAFETY_FACTOR = 0.9  # This leaves room for later batches that need more, and for validating and saving.


@dataclass
class FittingBatch:
    """What a dry run learned from a batch size that fits in memory."""

    size: int  # If the dataset is smaller than the requested batch size, this is the dataset's size.
    epoch_samples: int | None  # This is None if the length of an epoch is unknown.


@dataclass
class SizeLimit:
    """The largest batch size that was found to fit.

    Args:
        reason: Why no larger size was tried, or None if a larger size ran out of memory.
    """

    size: int
    reason: str | None

    @property
    def suggestion(self) -> int:
        """The batch size to train with.

        If a larger size ran out of memory, this is about 90% of the largest size that fit, as a safety
        margin. Sizes of 64 or more are then rounded down to a multiple of 8.
        """
        if self.reason:
            return self.size
        size = max(int(self.size * SAFETY_FACTOR), 1)
        return size - size % 8 if size >= 64 else size


def find_size_limit(config: ExperimentConfig) -> SizeLimit:
    """Return the largest training batch size that fits in memory, for `labrig find batch-size`.

    Starting from the configured batch size, the size is doubled until memory runs out, and the limit is then
    found by bisection. No size above the number of samples in an epoch or above MAX_BATCH_SIZE is suggested.
    """
    config.require_training()
    for key in ("loaders", "batch_sampler"):
        if config.settings.train.data_loader.written_value(key):
            raise InputError(
                f"with `{key}`, `{BATCH_SIZE_PATH}` does not set the size; try sizes with --fast-dev-run"
            )
    size = min(config.settings.train.data_loader.batch_size, MAX_BATCH_SIZE)
    ceiling = MAX_BATCH_SIZE
    largest_fitting = 0
    smallest_failing = None
    while True:
        is_first = largest_fitting == 0 and smallest_failing is None
        if batch := try_size_in_new_process(config, size, shows_warnings=is_first):
            largest_fitting = batch.size
            ceiling = min(batch.epoch_samples or MAX_BATCH_SIZE, MAX_BATCH_SIZE)
            if largest_fitting >= ceiling:
                reason = (
                    "it is the largest that is tried" if ceiling == MAX_BATCH_SIZE else "it is all the data"
                )
                return SizeLimit(largest_fitting, reason)
        else:
            smallest_failing = size
        if smallest_failing is None:
            size = min(2 * size, ceiling)
        elif smallest_failing == 1:
            raise RunError(
                "not even a batch of 1 fits; try `precision=bf16`, or `train.sharding` on more GPUs"
            )
        elif smallest_failing <= max(largest_fitting * BISECTION_TOLERANCE, largest_fitting + 1):
            return SizeLimit(largest_fitting, None)
        else:
            size = (largest_fitting + smallest_failing) // 2


def try_size_in_new_process(config: ExperimentConfig, size: int, shows_warnings: bool) -> FittingBatch | None:
    """Train a few steps with this batch size in a subprocess, and print whether the size fits in memory.

    Return None if the subprocess runs out of memory or dies. Every size would repeat the experiment's
    warnings, so they are printed only with `shows_warnings`.
    """
    load_config = config.loader_with({BATCH_SIZE_PATH: size})
    try:
        batch = call_in_new_process(try_size, load_config, size, "warning" if shows_warnings else "error")
    except BrokenProcessPool:
        print_message(f"{size:>7,} ends its process, as happens when the system has no memory left")
        return None
    print_message(f"{size:>7,} {'fits' if batch else 'runs out of memory'}")
    return batch


def try_size(load_config: Callable[[], ExperimentConfig], size: int, log_level: str) -> FittingBatch | None:
    """Train a few steps to see whether a batch size fits in memory. Return None if memory runs out.

    Other errors are raised. Call this in a subprocess: when training on a CPU, it permanently limits the
    memory of the calling process.

    Args:
        load_config: Returns the experiment, with its batch size already set to `size`.
    """

    def take_steps(setup: Setup, loop: TrainingLoop) -> FittingBatch:
        """Train a few steps, and return the largest batch size seen and the number of samples per epoch."""
        if setup.device.type == "cpu":
            limit_to_free_memory()
        largest_batch = 0
        for _ in range(STEPS_PER_SIZE):
            batches = fetch_batches(loop)
            take_step(loop, batches)
            largest_batch = max(largest_batch, batches[0].total)
            del batches  # Otherwise they would stay in memory while the next batches are fetched.
        loop.updater.metrics.take_means()  # This forces a GPU sync, which raises any pending CUDA error.
        if largest_batch < size:  # Even the largest batch was short, so it contained the whole epoch.
            return FittingBatch(largest_batch, epoch_samples=largest_batch)
        return FittingBatch(largest_batch, count_epoch_samples(setup))

    monitor = MemoryMonitor()
    try:
        return dry_run(load_config(), take_steps, log_level)
    except Exception as error:
        if monitor.is_out_of_memory(error):
            return None
        raise


def count_epoch_samples(setup: Setup) -> int | None:
    """Return the number of training samples in an epoch, or None if that is unknown.

    The dataset's length is preferred. The count of the feed, which supplies the batches, leaves out an
    incomplete last batch when `drop_last` is set.
    """
    (loader,) = setup.settings.data_loader.by_name().values()
    if isinstance(loader.dataset, Sized) and setup.feed.samples and loader.sampler is None:
        return len(loader.dataset)
    return setup.feed.samples
