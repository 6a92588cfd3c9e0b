"""Checking whether a layer does only what its class does, so that it may be computed another way."""

import torch
from torch import nn

# These devices use the other forms. On a CPU, the plain stem and plain narrow heads are faster.
REWRITTEN_DEVICES = ("cuda",)


def is_worth_rewriting(conv: nn.Conv2d) -> bool:
    """Return whether the stem or the head that starts with this layer trains faster in its rewritten form.

    Those forms work on channels-last pixels, so they are for a model that has that layout already.
    """
    weight = conv.weight
    return weight.device.type in REWRITTEN_DEVICES and weight.is_contiguous(memory_format=torch.channels_last)


def is_unmodified(module: nn.Module) -> bool:
    """Return whether a module has no hook, and its class's own `forward`."""
    # torch has no public way to list hooks.
    has_forward_hooks = module._forward_hooks or module._forward_pre_hooks
    has_backward_hooks = module._backward_hooks or module._backward_pre_hooks
    return not (has_forward_hooks or has_backward_hooks or "forward" in module.__dict__)


def is_plain_conv(
    layer: nn.Module, kind: type[nn.Conv2d | nn.ConvTranspose2d], kernel: int, stride: int, padding: int
) -> bool:
    """Return whether a layer is an unmodified convolution of exactly this class, with no further options."""
    return (
        type(layer) is kind
        and layer.kernel_size == (kernel, kernel)
        and layer.stride == (stride, stride)
        and layer.padding == (padding, padding)
        and layer.output_padding == (0, 0)
        and layer.dilation == (1, 1)
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and is_unmodified(layer)
    )
