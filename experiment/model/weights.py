"""Putting saved weights into a model."""

import copy
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from concern.digests import digest
from concern.errors import InputError
from concern.files import display_path
from concern.seeding import preserving_generators
from concern.shards import place_like
from experiment.model.quantized import load_quantization, quantization_names, quantize_like_model
from structure.joined import Joined, users_module

log = logging.getLogger("labrig")


def known_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a state dict's value, or None if it has no shape or is a lazy parameter.

    A lazy parameter accepts a weight of any shape.
    """
    is_lazy = nn.parameter.is_lazy(value)
    return None if is_lazy or not hasattr(value, "shape") else tuple(value.shape)


def compare_weights(
    model: nn.Module, weights: dict[str, Any], present: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Compare saved weights with the model's state dict, and return `(fitting names, mismatch messages)`.

    A weight fits if the model has one of the same name and shape. There is one message for each kind of
    mismatch: wrong shapes, missing keys and unexpected keys. The names in `present` do not count as missing.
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
        "not in the file": [name for name in shapes if name not in weights and name not in present],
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
    load_state(model, shard_like_model(model, weights))


def load_state(model: nn.Module, weights: dict[str, Any]) -> list[str]:
    """Load the entries of a state dict into the model, with the scales of any quantised weights.

    Return the names that the model's own `state_dict` has, but that it does not take back. Raise InputError
    if the model's value of such an entry is not the saved one.
    """
    weights = load_quantization(model, weights)
    result = model.load_state_dict(weights, strict=False)
    prefix = "module." if isinstance(model, Joined) else ""
    refused_names = [name.removeprefix(prefix) for name in getattr(result, "unexpected_keys", ())]
    state = model.state_dict() if refused_names else {}
    if lost_names := [
        name
        for name in refused_names
        if digest(weights.get(name), thorough=True) != digest(state.get(name), thorough=True)
    ]:
        raise InputError(f"the model's `load_state_dict` does not take {first_few(lost_names)} back")
    return refused_names


def require_restorable(model: nn.Module) -> None:
    """Raise InputError if the model's state dict has entries that its `load_state_dict` does not take back.

    Such a model would train, but no checkpoint could restore it. To find out, the model is given its own
    state, unless each entry is a parameter, a buffer, a quantised weight's scales or a module's extra state.
    """
    state = model.state_dict(keep_vars=True)
    ordinary_ids = set(map(id, [*model.parameters(), *model.buffers()]))
    unusual_names = {name for name, value in state.items() if id(value) not in ordinary_ids}
    if unusual_names:
        unusual_names -= quantization_names(model) | extra_state_names(model, unusual_names)
    if not unusual_names:
        return
    with preserving_generators():
        names = load_state(model, model.state_dict())
    if names:
        raise InputError(
            f"the model's `state_dict` has {first_few(names)}, which its `load_state_dict` does not take "
            "back, so no checkpoint could be opened. Make each a buffer, or give its module both "
            "`get_extra_state` and `set_extra_state`"
        )


def extra_state_names(model: nn.Module, names: set[str]) -> set[str]:
    """Return those of the state dict's `names` that `get_extra_state` gave, if all of them can be set."""
    for module_class in {type(module) for module in model.modules()}:
        has_getter = module_class.get_extra_state is not nn.Module.get_extra_state
        if has_getter and module_class.set_extra_state is nn.Module.set_extra_state:
            return set()
    return {name for name in names if name.endswith("extra_state")}


def load_what_fits(
    model: nn.Module, weights: dict[str, Any], path: Path, present: Collection[str] = ()
) -> None:
    """Load the weights whose names and shapes match the model, and log the rest, as for fine-tuning.

    Raise an InputError if no weight matches, apart from BatchNorm's batch counters. `path` is the file that
    the weights were read from, and is used only in messages. `present` names the weights that the file left
    out, and that the model already has as they were.
    """
    weights = translate_weights(model, weights)
    if adapt := getattr(users_module(model), "adapt_weights", None):  # It may resize a layer's rows.
        weights = adapt(weights)
    weights = quantize_like_model(model, weights)
    fitting, misfits = compare_weights(model, weights, present)
    if all(name.endswith("num_batches_tracked") for name in fitting):
        raise InputError(
            "\n  ".join([f"none of the weights in {display_path(path)} fits this model:", *misfits])
        )
    load_state(model, shard_like_model(model, {name: weights[name] for name in fitting}))
    heading = (
        f"loaded {len(fitting)} of {len(model.state_dict())} tensors from {display_path(path)}: "
        f"{first_few(fitting)}"
    )
    reshaped_names = sorted(model.state_dict().keys() & weights.keys() - set(fitting))
    shape_misfit = misfits.pop(0) if reshaped_names else None
    log.info("\n  ".join([heading, *misfits]))
    if shape_misfit:
        message = (
            f"{display_path(path)} has {shape_misfit}; these are not loaded, and start as they were built"
        )
        if names := frozen_among(model, reshaped_names):
            message += f"\n  Training will never change {first_few(names)}, which the model has frozen"
        log.warning(message)


def frozen_among(model: nn.Module, names: list[str]) -> list[str]:
    """Return those names of the state dict that are frozen parameters, less peft's unused copy of a head."""
    state = model.state_dict(keep_vars=True)
    return [
        name
        for name in names
        if isinstance(state[name], nn.Parameter)
        and not (state[name].requires_grad or "original_module" in name.split("."))
    ]
