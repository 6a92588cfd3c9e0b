"""Putting a checkpoint's weights into a model."""

import logging
from pathlib import Path
from typing import Any

from torch import nn

from concern.files import shown
from experiment.checkpoints.frozen import differing, left_out_weights
from experiment.checkpoints.values import as_given
from experiment.model.buffers import named_buffers, same_form, set_buffers
from experiment.model.prefixes import without_prefix
from experiment.model.weights import as_held_by, first_few, load_exactly, load_what_fits

log = logging.getLogger("labrig")


def model_part(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """All that the functions below need, which is less to send to other processes."""
    return {key: checkpoint[key] for key in ("model", "buffers", "left_out", "foreign") if key in checkpoint}


def weights_for(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    if checkpoint.get("foreign"):
        return without_prefix(model, checkpoint["model"], path)
    return as_held_by(model, as_given(checkpoint["model"]))


def load_model(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> None:
    """Make a model that was just built into the one that was validated."""
    set_buffers(model, checkpoint.get("buffers", {}))
    weights = weights_for(model, checkpoint, path)
    weights.update(left_out_weights(model, checkpoint, path))
    load_exactly(model, weights, path)


def load_for_fine_tuning(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> None:
    own, saved = named_buffers(model), checkpoint.get("buffers", {})
    set_buffers(model, {name: one for name, one in saved.items() if same_form(own.get(name), one["value"])})
    if names := differing(model, checkpoint.get("left_out", {})):
        log.warning(
            f"{shown(path)} was trained with other frozen weights, and lacks them: {first_few(names)}"
        )
    load_what_fits(model, weights_for(model, checkpoint, path), path)
