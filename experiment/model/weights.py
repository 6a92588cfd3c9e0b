"""Putting saved weights into a model."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.files import display_path
from concern.shards import place_like
from structure.joined import users_module

log = logging.getLogger("labrig")


def known_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a state dict's value, or None if it has no shape or is a lazy parameter.

    A lazy parameter accepts a weight of any shape.
    """
    is_lazy = nn.parameter.is_lazy(value)
    return None if is_lazy or not hasattr(value, "shape") else tuple(value.shape)


def compare_weights(model: nn.Module, weights: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Compare saved weights with the model's state dict, and return `(fitting names, mismatch messages)`.

    A weight fits if the model has one of the same name and shape. There is one message for each kind of
    mismatch: wrong shapes, missing keys and unexpected keys.
    """
    shapes = {name: known_shape(value) for name, value in model.state_dict().items()}
    fitting = [
        name for name in shapes if name in weights and shapes[name] in (None, known_shape(weights[name]))
    ]
    misfits_by_kind = {
        "of another shape": [
            f"{name} ({known_shape(weights[name])} there, {shapes[name]} here)"
            for name in shapes.keys() & weights.keys() - set(fitting)
        ],
        "not in the file": [name for name in shapes if name not in weights],
        "not in the model": [str(name) for name in weights if name not in shapes],
    }
    return fitting, [
        f"{len(names)} {kind}: {first_few(sorted(names))}" for kind, names in misfits_by_kind.items() if names
    ]


def first_few(names: list[str]) -> str:
    """Return the first six names joined by commas for a message, with an ellipsis if there are more."""
    return ", ".join([*names[:6], "…"] if len(names) > 6 else names)


def translate_weights(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Return saved weights under the names that the model has for them.

    A model with a method `translate_weights` knows how to read weights that were saved under other names.
    """
    if hasattr(model, "translate_weights"):
        weights = model.translate_weights(weights)
    return with_tied_copies(model, weights)


def with_tied_copies(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Return the saved weights with an entry for every name of each tied (shared) tensor of the model.

    A safetensors file stores a tied tensor under only one of its names.
    """
    storages = {name: storage_of(value) for name, value in model.state_dict(keep_vars=True).items()}
    weight_by_storage = {storage: weights[name] for name, storage in storages.items() if name in weights}
    complete_weights = copy.copy(weights)  # This keeps any `_metadata`.
    for name, storage in storages.items():
        if name not in weights and storage in weight_by_storage:
            complete_weights[name] = weight_by_storage[storage]
    return complete_weights


def storage_of(value: Any) -> Any:
    """Return a key that is equal for two values only if they are tensors in the same memory."""
    if (
        known_shape(value)
        and isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.data_ptr()
    ):
        return value.data_ptr(), value.shape, value.stride()
    return id(value) if isinstance(value, Tensor) else object()


def shard_like_model(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Return full weights converted for the model's `load_state_dict`, by sharding them as the model is.

    For a sharded parameter, each rank keeps only its own shard of the weight. Other weights are unchanged.
    """
    state = model.state_dict(keep_vars=True)
    placed_weights = copy.copy(weights)  # This keeps any `_metadata`.
    placed_weights.update({name: place_like(state.get(name), value) for name, value in weights.items()})
    return placed_weights


def load_pretrained(model: nn.Module) -> None:
    """Call `load_pretrained` of each module that has such a method.

    This is separate from construction, so that nothing is downloaded when a checkpoint will replace the
    weights.
    """
    modules: list[Any] = list(model.modules())
    for module in modules:
        if hasattr(module, "load_pretrained"):
            module.load_pretrained()


def load_strictly(model: nn.Module, weights: dict[str, Any], path: Path) -> None:
    """Load `weights` into the model strictly: raise an InputError if any name or shape does not match.

    `path` is the file that the weights were read from, and is used only in the error message.
    """
    weights = translate_weights(model, weights)
    _, misfits = compare_weights(model, weights)
    if misfits:
        advice = "Use the run's own config.yaml, or fine-tune what fits with `train --weights`."
        raise InputError(
            "\n  ".join([f"the weights in {display_path(path)} do not fit this model:", *misfits])
            + f"\n{advice}"
        )
    model.load_state_dict(shard_like_model(model, weights))


def load_what_fits(model: nn.Module, weights: dict[str, Any], path: Path) -> None:
    """Load the weights whose names and shapes match the model, and log the rest, as for fine-tuning.

    Raise an InputError if no weight matches, apart from BatchNorm's batch counters. `path` is the file that
    the weights were read from, and is used only in messages.
    """
    weights = translate_weights(model, weights)
    if adapt := getattr(users_module(model), "adapt_weights", None):  # It may resize a layer's rows.
        weights = adapt(weights)
    fitting, misfits = compare_weights(model, weights)
    if all(name.endswith("num_batches_tracked") for name in fitting):
        raise InputError(
            "\n  ".join([f"none of the weights in {display_path(path)} fits this model:", *misfits])
        )
    model.load_state_dict(shard_like_model(model, {name: weights[name] for name in fitting}), strict=False)
    heading = (
        f"loaded {len(fitting)} of {len(model.state_dict())} tensors from {display_path(path)}: "
        f"{first_few(fitting)}"
    )
    log.info("\n  ".join([heading, *misfits]))
