"""Rewriting a trained detector for faster inference. It gives the same maps, but cannot be trained again."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from structure.backbones.resnet import Block, ResNet
from structure.detection.decoder import SegDetector
from structure.detection.known_layers import has_only_known_layers

# These are the layers of the decoder's head once its batch norms are folded.
FOLDED_HEAD = [nn.Conv2d, nn.Identity, nn.ReLU, nn.ConvTranspose2d, nn.Identity, nn.ReLU, nn.ConvTranspose2d]


def speed_up(model: nn.Module) -> None:
    """Fold a detector's batch norms and make its weights channels-last, in place, for faster inference.

    A model that contains user-defined layers or hooks is left unchanged, since they may rely on the original
    layers.
    """
    if has_only_known_layers(model):
        fold_norms(model)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def rewrite_for_onnx(model: nn.Module) -> nn.Module:
    """Return a copy of a detector in the form that ONNX Runtime runs fastest.

    A model that contains user-defined layers or hooks is returned unchanged.
    """
    if not has_only_known_layers(model):
        return model
    model = copy.deepcopy(model)
    fold_norms(model)
    decoder = model.decoder
    if isinstance(decoder, SegDetector) and is_standard_folded_head(decoder.binarize):
        decoder.binarize = head_with_pixel_shuffle(decoder.binarize)
    return model


def fold_norms(model: nn.Module) -> None:
    """Merge each batch norm into the convolution before it, in place, and leave an Identity in its place."""
    for module in list(model.modules()):
        if isinstance(module, nn.Sequential):
            for index in range(1, len(module)):
                if folded_conv := fold_pair(module[index - 1], module[index]):
                    module[index - 1], module[index] = folded_conv, nn.Identity()
        elif isinstance(module, Block | ResNet):
            # A deformable `conv2` is applied without a bias, so its batch norm cannot be folded into it.
            numbers = (1, 3) if hasattr(module, "conv2_offset") else (1, 2, 3)
            for number in numbers:
                conv_name, norm_name = f"conv{number}", f"bn{number}"
                if folded_conv := fold_pair(
                    getattr(module, conv_name, None), getattr(module, norm_name, None)
                ):
                    setattr(module, conv_name, folded_conv)
                    setattr(module, norm_name, nn.Identity())


def fold_pair(conv: nn.Module | None, norm: nn.Module | None) -> nn.Module | None:
    """Return one convolution that equals `conv` followed by `norm`, or None if they cannot be fused."""
    if not (isinstance(conv, nn.Conv2d | nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d)):
        return None
    if norm.training or norm.running_mean is None:  # The norm uses the statistics of each batch.
        return None
    is_transposed = isinstance(conv, nn.ConvTranspose2d)
    if is_transposed and conv.groups > 1:  # torch cannot fold into such a layer.
        return None
    return fuse_conv_bn_eval(conv, norm, is_transposed)


def is_standard_folded_head(head: nn.Module) -> bool:
    """Return whether a head is SegDetector's standard head, unmodified except for folded batch norms."""
    if not isinstance(head, nn.Sequential) or list(map(type, head)) != FOLDED_HEAD:
        return False
    return all(
        layer.kernel_size == layer.stride == (2, 2)
        and layer.padding == layer.output_padding == (0, 0)
        and layer.dilation == (1, 1)
        and layer.bias is not None
        for layer in head
        if isinstance(layer, nn.ConvTranspose2d)
    )


def head_with_pixel_shuffle(head: nn.Sequential) -> nn.Sequential:
    """Return an equivalent of SegDetector's head, batch norms folded, without transposed convolutions.

    ONNX Runtime runs those slowly, and never in int8. A transposed convolution of size and stride 2 equals a
    1 × 1 convolution with a channel for each of its four pixels. So the whole head can stay at stride 4, and
    arrange its 16 channels as pixels at the end.
    """
    # Items 3 and 6 of the head are its two transposed convolutions.
    first, second = (cast(nn.ConvTranspose2d, head[index]) for index in (3, 6))
    assert first.bias is not None and second.bias is not None
    identity = torch.eye(2)
    # (y, x) indexes the 2 × 2 block that the first layer makes of each pixel, and (v, u) the 2 × 2 block that
    # the second layer makes of each of those.
    hidden_weight = first.weight.permute(2, 3, 1, 0).flatten(0, 2)
    output_weight = torch.einsum("cvu,yY,xX->yvxuYXc", second.weight[:, 0], identity, identity)
    return nn.Sequential(
        *list(head)[:3],
        pointwise_conv(hidden_weight, first.bias.repeat(4)),
        nn.ReLU(),
        pointwise_conv(output_weight.reshape(16, -1), second.bias.repeat(16)),
        nn.PixelShuffle(4),
    )


def pointwise_conv(weight: Tensor, bias: Tensor) -> nn.Conv2d:
    """Return a 1 × 1 convolution with this bias, and this weight of shape (outputs, inputs)."""
    layer = nn.Conv2d(weight.shape[1], weight.shape[0], 1, device="meta")
    layer.weight = nn.Parameter(weight[..., None, None].contiguous())
    layer.bias = nn.Parameter(bias)
    return layer
