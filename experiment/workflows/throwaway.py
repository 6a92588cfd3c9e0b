"""Keeping a dry run, of a rehearsal or a finder, from leaving anything behind."""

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

    The new process runs alone, even if a launcher started this one. Raise BrokenProcessPool if that process
    dies.
    """
    spawning = multiprocessing.get_context("spawn")
    with reserving_rank(), ProcessPoolExecutor(1, spawning, prepare_process) as pool:
        return pool.submit(work, *arguments).result()


def prepare_process() -> None:
    """Make a newly spawned process exit when its parent does, and start its workers in the default way."""

    def exit_with_parent() -> None:
        """Wait until the parent process has ended, and then end this process at once."""
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    # A spawned process would spawn its workers too, but they must start as they do in training.
    multiprocessing.set_start_method(None, force=True)


def isolating_overrides(folder: Path) -> dict[str, Any]:
    """Return overrides that send a run to `folder`, and keep it from the user's runs and online logs.

    They also turn off resuming, and whatever would end the run early.
    """
    return {
        "version": None,
        "fast_dev_run": False,
        "logger.log_dir": str(folder),
        "logger.writers": [],
        "logger.wandb": False,
        "train.time_limit": None,
        "train.early_stopping": None,  # A rehearsal's many validations would set it off.
        "train.trace": False,
        "train.checkpoint.resume": None,
        "train.model_saver.signal_path": None,
    }
