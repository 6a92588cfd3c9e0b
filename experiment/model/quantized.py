"""Saving and loading a model with bitsandbytes' quantised layers, as in QLoRA.

A 4-bit layer's state dict has the packed weight under `weight`, and its quantisation scales under keys such
as `weight.absmax`. The layer's own `load_state_dict` restores the weight but not the scales. An 8-bit
layer has a scale for each row, under `SCB`.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from concern.code_origin import is_library_instance

LIBRARY = "bitsandbytes.nn"


def packed_weights(model: nn.Module) -> dict[str, Any]:
    """Return the model's 4-bit weights that have been quantised, by their keys in the state dict."""
    if LIBRARY not in sys.modules:
        return {}
    return {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if is_library_instance(value, LIBRARY, "Params4bit") and value.quant_state
    }


def scale_keys(name: str, weight: Any) -> list[str]:
    """Return the keys under which a state dict has the scales of the 4-bit `weight`, whose key is `name`."""
    return [f"{name}.{key}" for key in weight.quant_state.as_dict(packed=True)]


def quantization_names(model: nn.Module) -> set[str]:
    """Return the keys of the scales of all the model's 4-bit weights."""
    return {key for name, weight in packed_weights(model).items() for key in scale_keys(name, weight)}


def layers_of(model: nn.Module, class_name: str) -> Iterator[Any]:
    """Yield the model's layers that are instances of the bitsandbytes class named `class_name`."""
    if LIBRARY in sys.modules:
        yield from (module for module in model.modules() if is_library_instance(module, LIBRARY, class_name))


def keep_weights_as_quantized(model: nn.Module) -> None:
    """Stop the model's 4-bit layers from repacking their weights at their first prediction on some CPUs.

    The repacking rounds the scales to bfloat16 permanently, so validating would change the trained model.
    """
    for layer in layers_of(model, "Linear4bit"):
        layer.support_avx512bf16_for_cpu = False


def load_quantization(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Load the saved scales of the model's 4-bit weights, and return the other entries for `load_state_dict`.

    A newly built model's own scales cannot be kept, since the saved weights may have been quantised
    differently, on another device. A 4-bit weight whose scales were not saved is dropped from the result.
    """
    for layer in layers_of(model, "Linear8bitLt"):
        # Loading needs an 8-bit layer's scales in `weight.SCB`, but its first forward pass moves them away.
        if layer.weight.SCB is None:
            layer.weight.SCB = layer.state.SCB
    remaining_weights = copy.copy(weights)  # This keeps any `_metadata`.
    for name, weight in packed_weights(model).items():
        keys = scale_keys(name, weight)
        scales = {key: remaining_weights.pop(key).clone() for key in keys if key in weights}
        if name in weights and len(scales) == len(keys):
            weight.quant_state = type(weight.quant_state).from_dict(scales, weight.device)
            if weight.module is not None:
                weight.module.quant_state = weight.quant_state
        else:
            remaining_weights.pop(name, None)  # Packed values are meaningless without their own scales.
    return remaining_weights


def quantize_like_model(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Return the saved weights, with each float tensor quantised to 4 or 8 bits if the model's own weight is.

    A model that was trained without quantisation can thus be the base of a QLoRA run.
    """
    converted_weights = with_8_bits_like_model(model, weights)
    layers = {id(layer.weight): layer for layer in layers_of(model, "Linear4bit")}
    for name, weight in packed_weights(model).items():
        state, values = weight.quant_state, converted_weights.get(name)
        if values is None or not values.is_floating_point():
            continue
        if is_transposed(layers.get(id(weight))):
            values = values.T
        if values.shape == state.shape:
            converted_weights[name], new_state = sys.modules["bitsandbytes.functional"].quantize_4bit(
                values.to(weight.device, state.dtype).contiguous(),
                blocksize=state.blocksize,
                compress_statistics=state.nested,
                quant_type=state.quant_type,
                quant_storage=weight.quant_storage,
            )
            scales = new_state.as_dict(packed=True)
            converted_weights.update({f"{name}.{key}": value for key, value in scales.items()})
    return converted_weights


def with_8_bits_like_model(model: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Return the saved weights, converted to or from 8 bits where only they or only the model have those.

    The shapes are the same, so loading would otherwise just cast between floats and integers.
    """
    converted_weights = copy.copy(weights)  # This keeps any `_metadata`.
    if LIBRARY not in sys.modules and not any(name.endswith(".SCB") for name in weights):
        return converted_weights
    layers = {id(getattr(layer, "weight", None)): layer for layer in model.modules()}
    for name, weight in model.state_dict(keep_vars=True).items():
        layer, values, prefix = layers.get(id(weight)), weights.get(name), name.removesuffix("weight")
        if layer is None or values is None:
            continue
        if is_library_instance(layer, LIBRARY, "Linear8bitLt") and weight.dtype == torch.int8:
            if values.is_floating_point():
                rows = (values.T if is_transposed(layer) else values).to(weight.device, torch.half)
                quantize = sys.modules["bitsandbytes.functional"].int8_vectorwise_quant
                converted_weights[name], converted_weights[f"{prefix}SCB"], _ = quantize(rows.contiguous())
        elif f"{prefix}SCB" in weights:
            rows = values * converted_weights.pop(f"{prefix}SCB")[:, None] / 127
            converted_weights[name] = rows.T if is_transposed(layer) else rows
            converted_weights.pop(f"{prefix}weight_format", None)
    return converted_weights


def is_transposed(layer: Any) -> bool:
    """Return whether a layer is GPT-2's Conv1D, whose weight is transposed, or has replaced one."""
    conv_class = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return getattr(layer, "source_cls", type(layer)) is conv_class
