"""Shrinking the checkpoints `best` and `final` for the setting `weights_only`, by dropping training state."""

from typing import Any

# `progress`, `length`, `updater` and `metrics_bytes` are small. With them, a run that has taken all its steps
# can still be resumed in order to finish.
KEPT_KEYS = (
    *("format", "layout", "labrig", "config", "scores", "threads", "model", "buffers", "left_out"),
    *("progress", "length", "updater", "metrics_bytes"),
)


def without_training_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a smaller checkpoint, without the state of the optimizers, the data loading and the components.

    Of the components, only the ModelSaver's state is kept, since it records the best score.
    """
    reduced = {key: checkpoint[key] for key in KEPT_KEYS if key in checkpoint}
    if "components" in checkpoint:  # In a sharded run, ranks other than 0 may lack this key.
        reduced["components"] = {"ModelSaver": checkpoint["components"]["ModelSaver"]}
    if "other_processes" in checkpoint:  # Scoring reads the number of training processes from its length.
        reduced["other_processes"] = [{} for _ in checkpoint["other_processes"]]
    return reduced | {"weights_only": True}


def is_weights_only(checkpoint: dict[str, Any]) -> bool:
    """Return whether this checkpoint was saved with `weights_only`, so its run can take no more steps."""
    return bool(checkpoint.get("weights_only"))
