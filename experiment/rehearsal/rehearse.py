"""Running a rehearsal's three dry runs, and reporting on them."""

import tempfile
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from concern.errors import InputError, RunError
from experiment.config import ExperimentConfig
from experiment.rehearsal.diagnosis import Rehearsal, diagnose, lost_counter_warnings
from experiment.rehearsal.dry_run import DryRun, RunName, record_dry_run
from experiment.workflows.throwaway import call_in_new_process, isolating_overrides


def rehearse(config: ExperimentConfig) -> Iterator[str]:
    """Check with three short runs that training repeats and resumes exactly, and yield the report's lines.

    Raise InputError if the repeated or the resumed run is not bit-identical to the uninterrupted run.
    """
    if config.settings.train.call is None:
        raise InputError(f"{config.title} has no `train` section to rehearse")
    with tempfile.TemporaryDirectory(prefix="labrig-") as folder:
        straight = run_in_new_process(config, "straight", Path(folder, "straight"), None)
        yield from (f"warning: {warning}" for warning in straight.warnings)
        yield straight.time_estimate
        stopped_workers, resumed_workers = other_worker_counts(straight)
        stopped = run_in_new_process(config, "stopped", Path(folder, "resumed"), stopped_workers)
        resumed = run_in_new_process(config, "resumed", Path(folder, "resumed"), resumed_workers)
    rehearsal = Rehearsal(straight, stopped, resumed)
    if diagnosis := diagnose(rehearsal, config):
        raise InputError(diagnosis)
    yield from (f"warning: {warning}" for warning in lost_counter_warnings(rehearsal))
    stop_step = rehearsal.stop_step
    if not resumed.batches:
        yield f"two runs have the same bits; they end at step {stop_step}, which leaves nothing to resume"
        return
    yield (
        f"the bits agree up to step {rehearsal.last_step}: straight with "
        f"num_workers={straight.worker_count}, and stopped after step {stop_step} and resumed in a new "
        f"process with num_workers={resumed.worker_count}"
    )


def other_worker_counts(straight: DryRun) -> tuple[int | None, int | None]:
    """Return the `num_workers` for the stopped run and the resumed run. None keeps the experiment's value.

    The counts differ from the straight run's, so that batches loaded with and without workers are compared.
    The exception is an iterable dataset that is split among the workers, since their number decides its
    order.
    """
    if straight.splits_stream:
        return None, None
    if straight.worker_count:
        return 0, 0
    return 0, 1


def run_in_new_process(
    config: ExperimentConfig, name: RunName, folder: Path, worker_count: int | None
) -> DryRun:
    """Run the dry run called `name` in a subprocess that writes into `folder`, and return its record.

    A `worker_count` of None keeps the experiment's `num_workers`.
    """
    overrides = isolating_overrides(folder) | {"logger.level": "warning" if name == "straight" else "error"}
    if worker_count is not None:
        overrides["train.data_loader.num_workers"] = worker_count
    if name == "resumed":
        overrides["train.checkpoint.resume"] = "auto"
    try:
        return call_in_new_process(record_dry_run, config.loader_with(overrides), name)
    except BrokenProcessPool:
        raise RunError(f"the process of the {name} run died; it may have run out of memory") from None
    except InputError as error:
        raise InputError(f"in the {name} run: {error}") from None
