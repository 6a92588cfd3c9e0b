"""What makes a run leave nothing behind, for a rehearsal or a finder."""

from pathlib import Path
from typing import Any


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
