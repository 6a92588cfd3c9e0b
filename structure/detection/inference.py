"""Rewriting a trained detector so that it gives the same maps sooner. It can no longer be trained."""

import copy
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from structure.backbones.resnet import Block, ResNet
from structure.detection.decoder import SegDetector


def speed_up(model: nn.Module) -> None:
    if is_built_in(model):
        fold_norms(model)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def for_onnx(model: nn.Module) -> nn.Module:
    """A copy in the form that ONNX Runtime runs fastest, or else the model itself."""
    if not is_built_in(model):
        return model
    model = copy.deepcopy(model)
    fold_norms(model)
    if isinstance(decoder := model.decoder, SegDetector):
        decoder.binarize = enlarging_last(decoder.binarize)
    return model


def is_built_in(model: nn.Module) -> bool:
    """A user's own parts may depend on a layer's weights or a tensor's layout, so they are left alone."""
    return all(type(one).__module__.startswith(("structure.", "torch.nn.")) for one in model.modules())


def fold_norms(model: nn.Module) -> None:
    for module in list(model.modules()):
        for first, second in neighbours(module):
            conv, norm = getattr(module, first, None), getattr(module, second, None)
            if isinstance(conv, nn.Conv2d | nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, first, fuse_conv_bn_eval(conv, norm, isinstance(conv, nn.ConvTranspose2d)))
                setattr(module, second, nn.Identity())


def enlarging_last(head: nn.Sequential) -> nn.Sequential:
    """A folded head without its transposed convolutions, which ONNX Runtime runs slowly, and never in int8.

    One of size and stride 2 is a 1 × 1 convolution with a channel for each of its four pixels. So the
    whole head can stay at stride 4, and arrange its 16 channels as pixels at the end.
    """
    first, second = (cast(nn.ConvTranspose2d, head[index]) for index in (3, 6))
    assert first.bias is not None and second.bias is not None
    same = torch.eye(2)
    # The first layer puts a pixel at (y, x), and the second at (v, u) inside that.
    hidden = first.weight.permute(2, 3, 1, 0).flatten(0, 2)
    output = torch.einsum("cvu,yY,xX->yvxuYXc", second.weight[:, 0], same, same).reshape(16, -1)
    return nn.Sequential(
        *list(head)[:3],
        pointwise(hidden, first.bias.repeat(4)),
        nn.ReLU(),
        pointwise(output, second.bias.repeat(16)),
        nn.PixelShuffle(4),
    )


def pointwise(weight: Tensor, bias: Tensor) -> nn.Conv2d:
    layer = nn.Conv2d(weight.shape[1], weight.shape[0], 1, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight[..., None, None].contiguous()), nn.Parameter(bias)
    return layer


def neighbours(module: nn.Module) -> list[tuple[str, str]]:
    """The names of layers where the second takes the first's output, and nothing else does."""
    if type(module) is nn.Sequential:
        return list(pairwise(module._modules))
    numbers = "13" if hasattr(module, "conv2_offset") else "123"  # a deformable convolution has no bias
    return [(f"conv{one}", f"bn{one}") for one in numbers] if isinstance(module, Block | ResNet) else []
