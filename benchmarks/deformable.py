"""Deformable convolution, forward and backward.

On one core, over a plain one: batch 2, 256 channels, 40 × 40. On a GPU, torchvision's over ours: the layers
of ResNet-18 for 16 images of 640 × 640.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from benchmarks.harness import Timer, compare, in_rounds, on_one_core, report, timed
from structure.backbones.deformable import deformable_conv

LAYERS = ((128, 80), (256, 40), (512, 20))  # channels and side
CALLS = 3  # in each timing, so that the host runs ahead of the GPU as it does in a model


def torchvision_conv(x: Tensor, steering: Tensor, weight: Tensor, stride: int) -> Tensor:
    from torchvision.ops import deform_conv2d

    offsets, logits = steering.split([18, 9], dim=1)
    return deform_conv2d(x, offsets, weight, stride=stride, padding=1, mask=logits.sigmoid())


def gpu_timer(
    conv: Callable[..., Tensor], channels: int, side: int, dtype: torch.dtype, layout: torch.memory_format
) -> Timer:
    torch.manual_seed(0)
    x, steering, upstream = (
        torch.randn(16, depth, side, side, device="cuda").to(dtype, memory_format=layout)
        for depth in (channels, 27, channels)
    )
    weight = torch.randn(channels, channels, 3, 3, device="cuda").to(memory_format=layout)
    inputs = [one.requires_grad_() for one in (x, steering, weight)]

    def work() -> None:
        for _ in range(CALLS):
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
                output = conv(*inputs, 1)
            torch.autograd.grad(output, inputs, upstream)
        torch.cuda.synchronize()

    return lambda: timed(work)() / CALLS


def on_the_gpu() -> None:
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        for channels, side in LAYERS:
            # Each has the layout that suits it.
            ours = gpu_timer(deformable_conv, channels, side, dtype, torch.channels_last)
            theirs = gpu_timer(torchvision_conv, channels, side, dtype, torch.contiguous_format)
            times = in_rounds({"ours": ours, "theirs": theirs}, 15)
            pairs = list(zip(times["theirs"], times["ours"], strict=True))
            report(f"torchvision over ours, {name}, {channels} × {side} × {side}", pairs, "≥ 3")


def on_the_cpu() -> None:
    on_one_core()
    shapes = ((2, 256, 40, 40), (2, 27, 40, 40), (256, 256, 3, 3))
    features, steering, weight = (torch.randn(shape, requires_grad=True) for shape in shapes)
    upstream = torch.randn(shapes[0])
    compare(
        "deformable over plain",
        timed(lambda: deformable_conv(features, steering, weight, 1).backward(upstream)),
        timed(lambda: conv2d(features, weight, padding=1).backward(upstream)),
        15,
        "≤ 3",
    )


if __name__ == "__main__":
    if torch.cuda.is_available() and find_spec("torchvision"):
        on_the_gpu()  # first, while the process has all its cores
    on_the_cpu()
