"""What makes a run leave nothing behind, for a rehearsal or a finder."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def in_own_process(work: Callable[..., T], *arguments: Any) -> T:
    """Raises BrokenProcessPool if that process dies."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process) as process:
        return process.submit(work, *arguments).result()


def prepare_process() -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # its own workers must start as they do in training


def kept_apart(folder: Path) -> dict[str, Any]:
    """Overrides with which nothing reaches the user's runs or their online logs."""
    return {
        "version": None,
        "fast_dev_run": False,
        "logger.log_dir": str(folder),
        "logger.writers": [],
        "logger.wandb": False,
        "train.time_limit": None,
        "train.early_stopping": None,  # a rehearsal's many validations would set it off
        "train.trace": False,
        "train.checkpoint.resume": None,
        "train.model_saver.signal_path": None,
    }
