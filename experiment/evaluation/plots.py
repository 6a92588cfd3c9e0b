"""Pictures that need only the model."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.imaging.pictures import PictureFolder
from concern.seeding import seed_globals
from experiment.model.forward import evaluating


def plot(visualizer: Any, seed: int, device: torch.device, model: nn.Module, folder: Path) -> PictureFolder:
    """Save the pictures of the visualizer's `plot` in the folder, and return them. It may have no `plot`."""
    saved_pictures = PictureFolder(folder)
    if hasattr(visualizer, "plot"):
        seed_globals(seed, "plot", device=device)
        with evaluating(model):
            saved_pictures.add(visualizer.plot(model))
    return saved_pictures
