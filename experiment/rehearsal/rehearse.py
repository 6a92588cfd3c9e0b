"""Running the three takes, and reporting on them."""

import tempfile
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from concern.errors import InputError, RunError
from experiment.config import ExperimentConfig
from experiment.rehearsal.diagnosis import Takes, diagnose, harmless_so_far
from experiment.rehearsal.take import Take, run_take
from experiment.workflows.throwaway import in_own_process, kept_apart


def rehearse(config: ExperimentConfig) -> Iterator[str]:
    """The lines of the report, as they become known. Raises InputError if the bits differ."""
    if config.settings.train.call is None:
        raise InputError(f"{config.title} has no `train` section to rehearse")
    with tempfile.TemporaryDirectory(prefix="labrig-") as folder:
        straight = take(config, "straight", Path(folder, "straight"), None)
        yield from (f"warning: {warning}" for warning in straight.warnings)
        yield straight.time
        own = straight.workers
        others = (None, None) if straight.splits_stream else (0, 0 if own else 1)
        stopped = take(config, "stopped", Path(folder, "resumed"), others[0])
        resumed = take(config, "resumed", Path(folder, "resumed"), others[1])
    workers = (own, stopped.workers, resumed.workers)
    takes = Takes(straight, stopped, resumed, workers)
    if cause := diagnose(takes, config):
        raise InputError(cause)
    yield from (f"warning: {warning}" for warning in harmless_so_far(takes))
    if not resumed.batches:
        yield f"two runs have the same bits; they end at step {takes.stop}, which leaves nothing to resume"
        return
    yield (
        f"the bits agree up to step {takes.last_step}: straight with num_workers={own}, and stopped "
        f"after step {takes.stop} and resumed in a new process with num_workers={workers[2]}"
    )


def take(config: ExperimentConfig, name: str, folder: Path, workers: int | None) -> Take:
    """With the file's own number of workers if none is given."""
    overrides = kept_apart(folder) | {"logger.level": "warning" if name == "straight" else "error"}
    if workers is not None:
        overrides["train.data_loader.num_workers"] = workers
    if name == "resumed":
        overrides["train.checkpoint.resume"] = "auto"
    try:
        return in_own_process(run_take, config.loader_with(overrides), name)
    except BrokenProcessPool:
        raise RunError(f"the process of the {name} run died; it may have run out of memory") from None
    except InputError as error:
        raise InputError(f"in the {name} run: {error}") from None
