"""Rewriting a trained detector so that it gives the same maps sooner. It can no longer be trained."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from structure.backbones.resnet import Block, ResNet


def speed_up(model: nn.Module) -> None:
    """Only with built-in parts: a user's own may depend on a layer's weights or a tensor's layout."""
    if not all(type(one).__module__.startswith(("structure.", "torch.nn.")) for one in model.modules()):
        return
    for module in list(model.modules()):
        for first, second in neighbours(module):
            conv, norm = getattr(module, first, None), getattr(module, second, None)
            if isinstance(conv, nn.Conv2d | nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, first, fuse_conv_bn_eval(conv, norm, isinstance(conv, nn.ConvTranspose2d)))
                setattr(module, second, nn.Identity())
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def neighbours(module: nn.Module) -> list[tuple[str, str]]:
    """The names of layers where the second takes the first's output, and nothing else does."""
    if type(module) is nn.Sequential:
        return list(pairwise(module._modules))
    numbers = "13" if hasattr(module, "conv2_offset") else "123"  # a deformable convolution has no bias
    return [(f"conv{one}", f"bn{one}") for one in numbers] if isinstance(module, Block | ResNet) else []
