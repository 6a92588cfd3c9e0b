"""Saving the visualizer's plots, which are drawn from the model alone, without a batch."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.imaging.pictures import PictureFolder
from concern.seeding import seed_globals
from experiment.model.forward import evaluating


def plot(visualizer: Any, seed: int, device: torch.device, model: nn.Module, folder: Path) -> PictureFolder:
    """Save the pictures from `visualizer.plot(model)` in the folder, and return them.

    If the visualizer has no `plot` method, nothing is saved.
    """
    saved_pictures = PictureFolder(folder)
    if hasattr(visualizer, "plot"):
        seed_globals(seed, "plot", device=device)
        with evaluating(model):
            saved_pictures.add(visualizer.plot(model))
    return saved_pictures
