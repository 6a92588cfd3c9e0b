"""DBNet's heads, and a way to compute them that trains faster on a GPU than their plain layers."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad

from structure.backbones.plain_layers import is_plain_conv, is_unmodified

# A GPU's tensor cores multiply a matrix only if its width is a multiple of this.
ALIGNMENT = 8


def make_head(inputs: int, width: int, bias: bool, initial_probability: float) -> nn.Sequential:
    """Return the layers that turn features at stride 4 into one channel of logits at the image's size.

    `inputs` and `width` are the numbers of input and hidden channels. Before training, the sigmoid of those
    logits is a flat map near `initial_probability`. `bias` gives the first convolution a bias.
    """
    hidden = nn.ConvTranspose2d(width, width, 2, stride=2)
    output = nn.ConvTranspose2d(width, 1, 2, stride=2)
    assert output.bias is not None
    with torch.no_grad():
        # Each 2 × 2 kernel starts with four equal values. With four random ones the map would begin as a
        # checkerboard, which takes hundreds of steps to unlearn.
        hidden.weight.copy_(hidden.weight[..., :1, :1].clone())
        output.weight.copy_(output.weight[..., :1, :1] / width**0.5)
        output.bias.fill_(math.log(initial_probability / (1 - initial_probability)))
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1, bias=bias),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        hidden,
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        output,
    )


def is_standard_head(head: nn.Module) -> bool:
    """Return whether a head is still as `make_head` made it, so that `run_heads` computes its function.

    It is not if a layer was replaced, hooked, parametrized or sharded on its own. A batch norm may be
    synchronised, since that too ignores the order of the pixels.
    """
    if type(head) is not nn.Sequential or len(head) != 7:
        return False
    first, first_norm, first_activation, hidden, norm, activation, output = cast(Any, head)
    return (
        all(is_unmodified(layer) for layer in (head, *head))
        and all(
            type(layer) is nn.BatchNorm2d or isinstance(layer, nn.SyncBatchNorm)
            for layer in (first_norm, norm)
        )
        and type(first_activation) is type(activation) is nn.ReLU
        and is_plain_conv(first, nn.Conv2d, kernel=3, stride=1, padding=1)
        and is_plain_conv(hidden, nn.ConvTranspose2d, kernel=2, stride=2, padding=0)
        and is_plain_conv(output, nn.ConvTranspose2d, kernel=2, stride=2, padding=0)
        and output.out_channels == 1
    )


def run_heads(heads: Sequence[nn.Sequential], features: Tensor) -> list[Tensor]:
    """Return the logits that each of these standard heads gives for the same (N, C, H, W) features.

    The heads' first convolutions run as one, so the features are read once and get one gradient.
    """
    convs = [cast(nn.Conv2d, head[0]) for head in heads]
    weight = torch.cat([conv.weight for conv in convs])
    bias = None
    if any(conv.bias is not None for conv in convs):
        biases = [weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias for conv in convs]
        bias = torch.cat(biases)
    outputs = conv2d(features, weight, bias, padding=1).split([conv.out_channels for conv in convs], dim=1)
    return [finish_head(head, output) for head, output in zip(heads, outputs, strict=True)]


def finish_head(head: Any, features: Tensor) -> Tensor:
    """Return a standard head's logits (N, 1, 4H, 4W), given its first convolution's output (N, C, H, W).

    A transposed convolution of size and stride 2 makes four pixels of each pixel, by one matrix product. The
    layers between the two transposed convolutions ignore the order of the pixels, so these are put in their
    places last, when they have only one channel.
    """
    _, first_norm, first_activation, hidden, norm, activation, output = head
    count, _, height, width = features.shape
    pixels = first_activation(first_norm(features)).permute(0, 2, 3, 1)
    pixels = expand_pixels(pixels, hidden).reshape(count, height, 4 * width, -1)
    pixels = activation(norm(pixels.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
    # The last four axes are the row and the column in the first layer's 2 × 2 block, and in the second's.
    logits = expand_pixels(pixels, output).reshape(count, height, width, 2, 2, 2, 2)
    return logits.permute(0, 1, 3, 5, 2, 4, 6).reshape(count, 1, 4 * height, 4 * width)


def expand_pixels(pixels: Tensor, layer: nn.ConvTranspose2d) -> Tensor:
    """Apply a transposed convolution of size and stride 2 to pixels whose channels are the last axis.

    The result's last axis has the channels of each of the four new pixels in turn, in row-major order.
    """
    weight = layer.weight.permute(2, 3, 1, 0).flatten(0, 2)
    margin = -len(weight) % ALIGNMENT
    bias = None if layer.bias is None else pad(layer.bias.repeat(4), (0, margin))
    return linear(pixels, pad(weight, (0, 0, 0, margin)), bias)[..., : len(weight)]
