"""Isolating the dry runs of a rehearsal, or of a finder."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from experiment.distributed.ranks import reserving_rank

Outcome = TypeVar("Outcome")


def call_in_new_process(work: Callable[..., Outcome], *arguments: Any) -> Outcome:
    """Call `work(*arguments)` in a newly spawned process, and return its result or raise its error.

    The subprocess joins no process group, even if a launcher such as torchrun started this process. Raise
    BrokenProcessPool if the subprocess dies.
    """
    spawning = multiprocessing.get_context("spawn")
    with reserving_rank(), ProcessPoolExecutor(1, spawning, prepare_process) as pool:
        return pool.submit(work, *arguments).result()


def prepare_process() -> None:
    """Make a spawned subprocess exit with its parent, and start its data workers by the default method."""

    def exit_with_parent() -> None:
        """Wait until the parent process has ended, and then end this process at once."""
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    # A spawned process would spawn its workers too, but they must start as they do in training.
    multiprocessing.set_start_method(None, force=True)


def isolating_overrides(folder: Path) -> dict[str, Any]:
    """Return config overrides that make a dry run write only into `folder`, and not to any online tracker.

    They also turn off resuming, and whatever would end the run early.
    """
    return {
        "version": None,
        "fast_dev_run": False,
        "logger.log_dir": str(folder),
        "logger.writers": [],
        "logger.wandb": False,
        "train.time_limit": None,
        "train.early_stopping": None,  # A rehearsal's many validations would trigger it.
        "train.trace": False,
        "train.checkpoint.resume": None,
        "train.model_saver.signal_path": None,
    }
