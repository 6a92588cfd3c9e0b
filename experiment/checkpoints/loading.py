"""Putting a checkpoint's weights into a model."""

import logging
from pathlib import Path
from typing import Any

from torch import nn

from concern.files import display_path
from experiment.checkpoints.frozen import differing_weights, left_out_weights
from experiment.checkpoints.values import from_storable
from experiment.model.buffers import have_same_metadata, named_buffers, set_buffers
from experiment.model.prefixes import without_prefix
from experiment.model.weights import first_few, load_strictly, load_what_fits, shard_like_model

log = logging.getLogger("labrig")


def model_part(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return only the part of a checkpoint that loading a model needs, to send less to other processes."""
    return {key: checkpoint[key] for key in ("model", "buffers", "left_out", "foreign") if key in checkpoint}


def weights_for(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the checkpoint's state dict, ready to be loaded into `model`.

    Another program's keys may have a prefix such as `model.`, which is dropped. If the checkpoint is labrig's
    and the model is sharded, each weight is this rank's shard.
    """
    if checkpoint.get("foreign"):
        return without_prefix(model, checkpoint["model"], path)
    return shard_like_model(model, from_storable(checkpoint["model"]))


def load_model(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> None:
    """Load a checkpoint's weights and buffers strictly into a model that was just built.

    The result is the model that training validated: with `ema`, it has the averaged weights.
    """
    set_buffers(model, checkpoint["buffers"])
    weights = weights_for(model, checkpoint, path)
    weights.update(left_out_weights(model, checkpoint, path))
    load_strictly(model, weights, path)


def load_for_fine_tuning(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> None:
    """Load the checkpoint's weights and buffers that match the model in name and shape, and log the rest."""
    buffers = named_buffers(model)
    fitting_buffers = {
        name: saved_buffer
        for name, saved_buffer in checkpoint["buffers"].items()
        if have_same_metadata(buffers.get(name), saved_buffer["value"])
    }
    set_buffers(model, fitting_buffers)
    if names := differing_weights(model, checkpoint["left_out"]):
        log.warning(
            f"{display_path(path)} was trained with other frozen weights, and lacks them: {first_few(names)}"
        )
    present = set(checkpoint["left_out"]) - set(names)
    # The model's `after_initial_weights` sets these from the others, so they are not missing.
    present.update(getattr(model, "derived_weight_names", ()))
    load_what_fits(model, weights_for(model, checkpoint, path), path, present)
