"""Putting saved weights into a model."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.files import shown
from concern.shards import placed_like

log = logging.getLogger("labrig")


def shape_of(value: Any) -> tuple[int, ...] | None:
    is_lazy = nn.parameter.is_lazy(value)  # it takes its shape from what is loaded
    return None if is_lazy or not hasattr(value, "shape") else tuple(value.shape)


def compare(model: nn.Module, weights: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The names that fit, and a line for each kind of misfit."""
    own = {name: shape_of(value) for name, value in model.state_dict().items()}
    fitting = [name for name in own if name in weights and own[name] in (None, shape_of(weights[name]))]
    kinds = {
        "of another shape": [
            f"{name} ({shape_of(weights[name])} there, {own[name]} here)"
            for name in own.keys() & weights.keys() - set(fitting)
        ],
        "not in the file": [name for name in own if name not in weights],
        "not in the model": [str(name) for name in weights if name not in own],
    }
    return fitting, [
        f"{len(names)} {kind}: {first_few(sorted(names))}" for kind, names in kinds.items() if names
    ]


def first_few(names: list[str]) -> str:
    return ", ".join([*names[:6], "…"] if len(names) > 6 else names)


def translated(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """A model may know how to read weights that were saved under other names."""
    if hasattr(model, "translate_weights"):
        weights = model.translate_weights(weights)
    return with_tied_copies(model, weights)


def with_tied_copies(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """A safetensors file has a tensor that several modules share under only one of its names."""
    own = {name: storage_of(value) for name, value in model.state_dict(keep_vars=True).items()}
    given = {storage: weights[name] for name, storage in own.items() if name in weights}
    complete = copy.copy(weights)  # with any `_metadata`
    complete.update({name: given[one] for name, one in own.items() if name not in weights and one in given})
    return complete


def storage_of(value: Any) -> Any:
    """Equal for two tensors that are the same memory."""
    if shape_of(value) and isinstance(value, Tensor) and value.layout == torch.strided and value.data_ptr():
        return value.data_ptr(), value.shape, value.stride()
    return id(value) if isinstance(value, Tensor) else object()


def as_held_by(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """For a sharded model, this process's part of each weight."""
    own, held = model.state_dict(keep_vars=True), copy.copy(weights)  # with any `_metadata`
    held.update({name: placed_like(own.get(name), value) for name, value in weights.items()})
    return held


def load_pretrained(model: nn.Module) -> None:
    """Apart from construction, so that nothing is fetched when a checkpoint follows."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if hasattr(module, "load_pretrained"):
            module.load_pretrained()


def load_exactly(model: nn.Module, weights: dict[str, Any], path: Path) -> None:
    weights = translated(model, weights)
    if misfits := compare(model, weights)[1]:
        advice = "Use the run's own config.yaml, or fine-tune what fits with `train --weights`."
        raise InputError(
            "\n  ".join([f"the weights in {shown(path)} do not fit this model:", *misfits]) + f"\n{advice}"
        )
    model.load_state_dict(as_held_by(model, weights))


def load_what_fits(model: nn.Module, weights: dict[str, Any], path: Path) -> None:
    weights = translated(model, weights)
    if adapt := getattr(model, "adapt_weights", None):  # such as to keep some rows of a resized layer
        weights = adapt(weights)
    fitting, misfits = compare(model, weights)
    if all(name.endswith("num_batches_tracked") for name in fitting):
        raise InputError("\n  ".join([f"none of the weights in {shown(path)} fits this model:", *misfits]))
    model.load_state_dict(as_held_by(model, {name: weights[name] for name in fitting}), strict=False)
    heading = (
        f"loaded {len(fitting)} of {len(model.state_dict())} tensors from {shown(path)}: {first_few(fitting)}"
    )
    log.info("\n  ".join([heading, *misfits]))
