"""The time of a detector's forward and backward pass, with its stem and heads rewritten and as plain layers.

`python -m benchmarks.detector_step [ROUNDS]` uses a GPU if there is one. On a CPU labrig keeps the plain
layers, so "as shipped" should be 1×, and "rewritten" shows what the other forms would cost.
"""

import sys
from unittest.mock import patch

import torch
from torch import nn

from benchmarks.harness import Timer, in_rounds, report_over, timed
from experiment.model.layout import to_channels_last
from structure.backbones import plain_layers
from structure.backbones.resnet import resnet18
from structure.backbones.slim import SlimBackbone
from structure.detection.decoder import SegDetector

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMS = {"plain layers": (), "as shipped": plain_layers.REWRITTEN_DEVICES, "rewritten": (DEVICE,)}


def step_timer(
    backbone: nn.Module, decoder: nn.Module, images: torch.Tensor, devices: tuple[str, ...]
) -> Timer:
    """Return a timer of one forward and backward pass, in which the layers are rewritten on these devices."""

    def step() -> None:
        with patch.object(plain_layers, "REWRITTEN_DEVICES", devices):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                maps = decoder(backbone(images), training=True)
            maps["thresh_binary"].mean().backward()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return timed(step)


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 11
    paper_shape = (16, 3, 640, 640) if DEVICE == "cuda" else (2, 3, 256, 256)
    for name, backbone, width, shape in (
        ("The model of `receipts`", SlimBackbone(), 32, (4, 3, 256, 256)),
        ("ResNet-18", resnet18(pretrained=False), 256, paper_shape),
    ):
        decoder = SegDetector(backbone.channels, width, adaptive=True)
        model = nn.ModuleList([backbone, decoder]).to(DEVICE)
        to_channels_last(model)
        images = torch.randn(shape, device=DEVICE)
        print(f"{name}, on images of the shape {shape}:")
        timers = {label: step_timer(backbone, decoder, images, devices) for label, devices in FORMS.items()}
        report_over("plain layers", in_rounds(timers, rounds), FORMS)
