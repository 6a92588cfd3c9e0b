"""Checkpoints without the state of the training, which `weights_only` makes of `best` and `final`."""

from typing import Any

# `progress`, `length`, `updater` and `metrics_bytes` are small, and let a run end that has no step left.
KEPT_KEYS = (
    *("format", "layout", "labrig", "config", "scores", "threads", "model", "buffers", "left_out"),
    *("progress", "length", "updater", "metrics_bytes"),
)


def without_training_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint without the state of its optimizers, its data and its components."""
    reduced = {key: checkpoint[key] for key in KEPT_KEYS if key in checkpoint}
    if "components" in checkpoint:  # Only the main process of a sharded run need have them.
        reduced["components"] = {"ModelSaver": checkpoint["components"]["ModelSaver"]}
    if "other_processes" in checkpoint:  # Scoring needs their number.
        reduced["other_processes"] = [{} for _ in checkpoint["other_processes"]]
    return reduced | {"weights_only": True}


def is_weights_only(checkpoint: dict[str, Any]) -> bool:
    """Return whether a run saved this checkpoint with `weights_only`, so that no step can follow it."""
    return bool(checkpoint.get("weights_only"))
