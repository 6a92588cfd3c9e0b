"""The largest batch that fits in memory. Each try has a process of its own, which it may take down."""

from collections.abc import Callable, Sized
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from concern.errors import InputError, RunError
from concern.streams import tell
from experiment.config import ExperimentConfig
from experiment.training.loop import TrainingLoop
from experiment.tuning.memory import is_out_of_memory, limit_to_free_memory
from experiment.tuning.probing import probe, take_step
from experiment.workflows.throwaway import in_own_process
from experiment.workflows.train_setup import Setup

PATH = "train.data_loader.batch_size"
STEPS = 3  # the optimizer's state is there only from the second
LARGEST = 2**16
PRECISION = 1.1  # the search ends when what fits and what does not are this close
HEADROOM = 0.9  # for later batches that are larger, and for validating and saving


@dataclass
class Fit:
    size: int
    samples: int | None  # in an epoch, if known


@dataclass
class Limit:
    size: int  # the largest that was found to fit
    reason: str | None  # why no larger one was tried, unless one ran out of memory

    @property
    def suggestion(self) -> int:
        if self.reason:
            return self.size
        size = max(int(self.size * HEADROOM), 1)
        return size - size % 8 if size >= 64 else size


def find_limit(config: ExperimentConfig) -> Limit:
    """Doubles the file's size, and then bisects."""
    config.require_training()
    for key in ("loaders", "batch_sampler"):
        if config.settings.train.data_loader.given(key):
            raise InputError(f"with `{key}`, `{PATH}` does not set the size; try sizes with --fast-dev-run")
    size = min(config.settings.train.data_loader.batch_size, LARGEST)
    fits, too_large = 0, None
    while True:
        if fit := attempt(config, size, is_first=not (fits or too_large)):
            fits, most = fit.size, min(fit.samples or LARGEST, LARGEST)
            if fits >= most:
                return Limit(
                    fits, "it is the largest that is tried" if most == LARGEST else "it is all the data"
                )
        else:
            too_large = size
        if too_large is None:
            size = min(2 * size, most)
        elif too_large == 1:
            raise RunError(
                "not even a batch of 1 fits; try `precision=bf16`, or `train.sharding` on more GPUs"
            )
        elif too_large <= max(fits * PRECISION, fits + 1):
            return Limit(fits, None)
        else:
            size = (fits + too_large) // 2


def attempt(config: ExperimentConfig, size: int, is_first: bool) -> Fit | None:
    load = config.loader_with({PATH: size})
    try:
        fit = in_own_process(try_steps, load, size, "warning" if is_first else "error")
    except BrokenProcessPool:  # the system has killed it
        fit = None
    tell(f"{size:>7,} {'fits' if fit else 'runs out of memory'}")
    return fit


def samples_of(setup: Setup) -> int | None:
    """The feed's own count is less the short batch that it drops."""
    (loader,) = setup.settings.data_loader.by_name().values()
    if isinstance(loader.dataset, Sized) and setup.feed.samples and loader.sampler is None:
        return len(loader.dataset)
    return setup.feed.samples


def try_steps(load: Callable[[], ExperimentConfig], size: int, level: str) -> Fit | None:
    def take_steps(setup: Setup, loop: TrainingLoop) -> Fit:
        if setup.device.type == "cpu":
            limit_to_free_memory()
        found = max(take_step(loop) for _ in range(STEPS))
        loop.updater.metrics.take_means()  # waits for a GPU
        return Fit(found, found if found < size else samples_of(setup))

    try:
        return probe(load(), take_steps, level)
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
