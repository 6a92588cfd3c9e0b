"""Time the deformable convolution's forward and backward passes.

On one core, it is compared with a plain convolution, at batch 2, 256 channels and 40 × 40. On a GPU,
torchvision's is compared with labrig's, on the layers of ResNet-18 for 16 images of 640 × 640.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from benchmarks.harness import Timer, compare, in_rounds, on_one_core, report, timed
from structure.backbones.deformable import deformable_conv

LAYERS = ((128, 80), (256, 40), (512, 20))  # Each layer is given by its channels and its side.
CALLS = 3  # Each timing has this many calls, so that the host runs ahead of the GPU as it does in a model.


def torchvision_conv(x: Tensor, offset_map: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Apply torchvision's deformable convolution to the arguments that `deformable_conv` takes."""
    from torchvision.ops import deform_conv2d

    offsets, logits = offset_map.split([18, 9], dim=1)
    return deform_conv2d(x, offsets, weight, stride=stride, padding=1, mask=logits.sigmoid())


def gpu_timer(
    conv: Callable[..., Tensor], channels: int, side: int, dtype: torch.dtype, layout: torch.memory_format
) -> Timer:
    """Return a timer for one forward and backward pass of a deformable convolution on random inputs."""
    torch.manual_seed(0)
    x, offset_map, output_gradient = (
        torch.randn(16, depth, side, side, device="cuda").to(dtype, memory_format=layout)
        for depth in (channels, 27, channels)
    )
    weight = torch.randn(channels, channels, 3, 3, device="cuda").to(memory_format=layout)
    inputs = [tensor.requires_grad_() for tensor in (x, offset_map, weight)]

    def work() -> None:
        for _ in range(CALLS):
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
                output = conv(*inputs, 1)
            torch.autograd.grad(output, inputs, output_gradient)
        torch.cuda.synchronize()

    return lambda: timed(work)() / CALLS


def measure_on_gpu() -> None:
    """Print the time of torchvision's operator over that of labrig's, for each layer and precision."""
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        for channels, side in LAYERS:
            # Each operator gets the memory layout that suits it.
            labrig_timer = gpu_timer(deformable_conv, channels, side, dtype, torch.channels_last)
            torchvision_timer = gpu_timer(torchvision_conv, channels, side, dtype, torch.contiguous_format)
            times = in_rounds({"labrig": labrig_timer, "torchvision": torchvision_timer}, 15)
            pairs = list(zip(times["torchvision"], times["labrig"], strict=True))
            report(f"torchvision over ours, {name}, {channels} × {side} × {side}", pairs, "≥ 3")


def measure_on_cpu() -> None:
    """Print the time of a deformable convolution over that of a plain one, on one core."""
    on_one_core()
    shapes = ((2, 256, 40, 40), (2, 27, 40, 40), (256, 256, 3, 3))
    features, offset_map, weight = (torch.randn(shape, requires_grad=True) for shape in shapes)
    output_gradient = torch.randn(shapes[0])
    compare(
        "deformable over plain",
        timed(lambda: deformable_conv(features, offset_map, weight, 1).backward(output_gradient)),
        timed(lambda: conv2d(features, weight, padding=1).backward(output_gradient)),
        15,
        "≤ 3",
    )


if __name__ == "__main__":
    if torch.cuda.is_available() and find_spec("torchvision"):
        measure_on_gpu()  # This comes first, while the process still has all its cores.
    measure_on_cpu()
