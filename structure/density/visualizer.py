"""A picture of a model's points next to the density that they should follow."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from pydantic import PositiveFloat, PositiveInt

from concern.imaging.drawing import font, tile_pictures
from structure.density.densities import Density

BINS, SIDE = 160, 320
INK = np.array([30, 64, 175])


@dataclass
class DensityVisualizer:
    """Plot the target's density next to a histogram of the model's points.

    Args:
        target: The density to show, which has `log_prob(points)`.
        reach: Both axes run from `-reach` to `reach`.
        points: The number of points that the model samples.
    """

    target: Density
    reach: PositiveFloat = 4
    points: PositiveInt = 50_000

    def plot(self, model: Any) -> dict[str, Image.Image]:
        """Sample points from the model, and return a picture of the target next to their histogram."""
        points = model(self.points, training=False)["points"].float()
        edges = torch.linspace(-self.reach, self.reach, BINS + 1)
        middles = ((edges[1:] + edges[:-1]) / 2).to(points.device)
        expected = self.target.log_prob(torch.cartesian_prod(middles, middles)).softmax(0).view(BINS, BINS)
        x, y = points.nan_to_num(np.inf).cpu().numpy().T
        counts = np.histogram2d(x, y, edges.numpy())[0]
        densities = {"target": expected.cpu().numpy(), "model": counts / self.points}
        peak = float(expected.max())
        panels = [draw_panel(title, density / peak) for title, density in densities.items()]
        return {"density": tile_pictures(panels, 2)}


def draw_panel(title: str, density: np.ndarray) -> Image.Image:
    """Return a titled heat map of `density`, which is indexed [x, y]. A value of 1 gets the full colour."""
    strength = np.sqrt(density.clip(0, 1)).T[::-1, :, None]
    picture = Image.fromarray((255 + (INK - 255) * strength).astype(np.uint8))
    picture = picture.resize((SIDE, SIDE), Image.Resampling.NEAREST)
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 0, SIDE - 1, SIDE - 1), outline="silver")
    pen.text((8, 6), title, "black", font(14))
    return picture
