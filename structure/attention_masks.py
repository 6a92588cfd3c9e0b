"""Making transformers' attention masks in a training step without reading a value back from the device.

transformers checks whether a padding mask is all ones, since attention is fastest with no mask at all. That
check waits for the GPU. It is left out while a CUDA graph is captured, so the graph would get other kernels
than an eager step. labrig checks the mask while it is still on the host, and gives the answer to the mask
functions. They then choose what transformers would have chosen, whether or not the step is captured.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from concern.code_origin import is_library_instance
from concern.tensors import map_tensors

# Each argument for a padding mask is listed with the arguments whose shape it has, in order of priority.
MASKED_ARGUMENTS = {
    "attention_mask": ("input_ids",),
    "decoder_attention_mask": ("decoder_input_ids", "labels"),
}
CONVERSIONS = {Tensor.to, Tensor.bool, Tensor.view, Tensor.reshape, Tensor.contiguous}
METADATA_TYPES = (int, torch.Size, torch.dtype, torch.device)


@dataclass
class Padding:
    """Whether a mask has any zero, or None if that is not known. A mask's conversions share this object."""

    is_present: bool | None


class KnownMask(Tensor):
    """A padding mask that tells whether it has any zero, without a look at its values.

    Its conversions, such as `mask.to(torch.bool)`, tell that too. Any other use of its values gives an
    ordinary tensor, and makes the answer unknown, since the mask may be written to.
    """

    plain: Tensor
    padding: Padding

    @classmethod
    def of(cls, mask: Tensor, padding: Padding) -> "KnownMask":
        """Return a KnownMask that shares its memory with `mask`."""
        known_mask = mask.as_subclass(cls)
        known_mask.plain, known_mask.padding = mask, padding
        return known_mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Call a torch function with the plain masks, and keep or drop what is known about their padding."""
        masks: list[KnownMask] = []

        def unwrap(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, KnownMask):
                return tensor
            masks.append(tensor)
            return tensor.plain

        plain_args, plain_kwargs = map_tensors((args, kwargs or {}), unwrap)
        result = func(*plain_args, **plain_kwargs)
        if func in CONVERSIONS and isinstance(args[0], KnownMask):
            return cls.of(result, args[0].padding)
        if not isinstance(result, METADATA_TYPES):
            for mask in masks:
                mask.padding.is_present = None
        return result


def without_known_padding(value: Any) -> Any:
    """Return a KnownMask as an ordinary tensor, and any other value unchanged."""
    return value.plain if isinstance(value, KnownMask) else value


def has_padding(mask: Any) -> bool | None:
    """Return whether a padding mask on the host has any zero, or None if `mask` is not such a tensor."""
    if type(mask) is Tensor and mask.is_cpu and mask.ndim == 2 and not mask.requires_grad:
        return not mask.bool().numpy().all()
    return None


def with_implied_masks(keywords: dict[str, Any], implied_masks: dict[str, str]) -> dict[str, Any]:
    """Return a model's keyword arguments, with a mask of ones for each of `implied_masks` that they lack.

    `implied_masks` maps the name of a mask to the argument whose shape it has. Nothing is added beside
    `position_ids`, since without a mask those say where the texts of a packed row begin.
    """
    if "position_ids" in keywords or "decoder_position_ids" in keywords:
        return dict(keywords)
    return keywords | {
        name: KnownMask.of(torch.ones_like(keywords[source]), Padding(False))
        for name, source in implied_masks.items()
        if keywords.get(name) is None and source in keywords
    }


def has_pretrained_model(model: nn.Module) -> bool:
    """Return whether the model is, or contains, a model of transformers."""
    return any(is_library_instance(module, "transformers", "PreTrainedModel") for module in model.modules())


def make_mask(original: Callable[..., Any], has_causal_flag: bool, /, *args: Any, **keywords: Any) -> Any:
    """Return what one of transformers' mask functions returns, without its look at the padding mask.

    The result is None if attention needs no mask. If it is not known whether there is padding, the mask is
    made, which is always right. Only on a CPU, where looking costs nothing, is that left to transformers.

    Args:
        original: The function of transformers.
        has_causal_flag: Whether this kind of attention can be causal without a mask.
    """
    if torch.compiler.is_compiling():
        return original(*args, **keywords)
    mask, key_count = keywords.get("attention_mask"), keywords.get("kv_length", 0)
    is_padded = None
    if isinstance(mask, KnownMask):
        is_padded, mask = mask.padding.is_present, mask.plain
        if is_padded is False and mask.shape[-1] == key_count:
            mask = None
        keywords["attention_mask"] = mask
    if mask is None:
        is_causal = has_causal_flag and keywords.get("allow_is_causal_skip")
        is_causal = is_causal and keywords.get("q_length") == key_count
        has_window = key_count >= (keywords.get("local_size") or key_count + 1)
        if (is_causal or keywords.get("allow_is_bidirectional_skip")) and not has_window:
            return None
    elif is_padded is not None or not mask.is_cpu:
        keywords |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return original(*args, **keywords)


def call_with_plain_masks(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call a function with an ordinary tensor for each KnownMask, as code that gets compiled needs."""
    keywords = {name: without_known_padding(value) for name, value in keywords.items()}
    return function(*map(without_known_padding, args), **keywords)


@cache
def replacement_for(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return the mask function for a kind of attention. It stays one object, as torch.compile compares it."""
    if name in ("sdpa", "eager"):
        return partial(make_mask, original, name == "sdpa")
    return partial(call_with_plain_masks, original)


@contextmanager
def masks_without_waits() -> Iterator[None]:
    """Within the block, have transformers make the masks of `sdpa` and `eager` attention with `make_mask`."""
    from transformers import AttentionMaskInterface

    originals = dict(AttentionMaskInterface())
    for name, original in originals.items():
        AttentionMaskInterface.register(name, replacement_for(original, name))
    try:
        yield
    finally:
        for name, original in originals.items():
            AttentionMaskInterface.register(name, original)
