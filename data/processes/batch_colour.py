"""Random changes of colour for a whole batch, on the device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from concern.config.bounds import Fraction
from concern.errors import InputError
from concern.imaging.pixels import NORMALIZATIONS
from data.processes.colour import GREY_WEIGHTS

# Multiplying a colour by this matrix takes the cross product of the unit grey axis with that colour.
GREY_AXIS_CROSS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
OVERSHOOT = 64  # An earlier data process may have left the range of pixels by this many grey levels.


class ColourSpace:
    """The constants for changing colours under one style of normalisation.

    They are tensors on `device`, with their channels in the order that the style gives a model.
    """

    def __init__(self, style: str, device: torch.device) -> None:
        def to_tensor(values: np.ndarray) -> Tensor:
            """Return an array as a float32 tensor on `device`."""
            return torch.tensor(values.tolist(), dtype=torch.float32, device=device)

        channels, means, stds = NORMALIZATIONS[style]
        self.means = to_tensor(np.broadcast_to(means[:, 0], (3, 1)))
        self.stds = to_tensor(np.broadcast_to(stds[:, 0], (3, 1)))
        self.black = ((0 - self.means) / self.stds)[..., None]
        self.white = ((255 - self.means) / self.stds)[..., None]
        self.identity = to_tensor(np.eye(3))
        self.grey_weights = to_tensor(GREY_WEIGHTS[None, channels])
        self.grey_axis_cross = to_tensor(GREY_AXIS_CROSS[channels, channels])

    def is_in_range(self, images: Tensor) -> bool:
        """Return whether all values of normalised `images` lie between black and white, or nearly so."""
        slack = OVERSHOOT / self.stds[..., None]
        return not ((images < self.black - slack) | (images > self.white + slack)).any()


@dataclass(kw_only=True)
class BatchColorJitter:
    """ColorJitter for `train.device_processes`. It draws new changes for each normalised `image` of a batch.

    Args:
        brightness: The brightness is multiplied by a factor from 1 − this to 1 + this.
        contrast: The distance from the image's mean grey is multiplied by a factor from 1 ± this.
        saturation: The distance of each pixel from its own grey is multiplied by a factor from 1 ± this.
        hue: The most that colours turn about the grey axis, as a fraction of a full turn.
    """

    brightness: Fraction = 0.125
    contrast: Fraction = 0.0
    saturation: Fraction = 0.5
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    def __post_init__(self) -> None:
        self.colour_spaces: dict[tuple[str, torch.device], ColourSpace] = {}

    def __call__(self, batch: Any) -> Any:
        """Return a copy of the batch in which each `image` has its colours changed at random."""
        images = batch.get("image") if isinstance(batch, Mapping) else None
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.shape[1:-2] == (3,)):
            raise InputError(
                "BatchColorJitter needs a batch whose `image` is a stack from NormalizeImage; "
                "it belongs under `train.device_processes`, and ColorJitter under a dataset's `processes`"
            )
        space = self.colour_space_of(batch)
        matrix, shift = self.draw_colour_transforms(images, space)
        # The transform is for pixels from 0 to 255. These lines make it work on normalised values.
        shift = (shift + (matrix * space.means.T).sum(2, keepdim=True) - space.means) / space.stds
        matrix = matrix * (space.stds.T / space.stds)
        # The channels are added one by one, since so thin a matrix product would leave a GPU's tiles empty.
        weights = matrix[..., None].split(1, dim=2)
        planes = images.split(1, dim=1)
        new_images = torch.addcmul(shift[..., None], weights[0], planes[0])
        new_images.addcmul_(weights[1], planes[1]).addcmul_(weights[2], planes[2])
        return {**batch, "image": new_images.clamp_(space.black, space.white).to(images.dtype)}

    def draw_colour_transforms(self, images: Tensor, space: ColourSpace) -> tuple[Tensor, Tensor]:
        """Return a random 3 × 3 matrix and 3 × 1 shift for each image.

        A pixel with values from 0 to 255 is changed to matrix @ pixel + shift.
        """

        def draw_uniform(middle: float, spread: float) -> Tensor:
            """Return a uniform draw from `middle` ± `spread` for each image, shaped (count, 1, 1)."""
            return space.identity.new_empty(len(images), 1, 1).uniform_(middle - spread, middle + spread)

        brightness = draw_uniform(1, self.brightness)
        matrix = torch.lerp(space.grey_weights, space.identity, draw_uniform(1, self.saturation))
        shift = torch.zeros_like(brightness)
        if self.hue:
            angle = draw_uniform(0, 2 * math.pi * self.hue)
            # This is Rodrigues' formula for a rotation about the grey axis.
            matrix = matrix @ (
                angle.cos() * space.identity + (1 - angle.cos()) / 3 + angle.sin() * space.grey_axis_cross
            )
        if self.contrast:
            contrast = draw_uniform(1, self.contrast)
            mean_colour = images.mean((2, 3))[..., None] * space.stds + space.means
            matrix = contrast * matrix
            shift = (1 - contrast) * (mean_colour * space.grey_weights.T).sum(1, keepdim=True)
        return brightness * matrix, brightness * shift

    def colour_space_of(self, batch: Any) -> ColourSpace:
        """Return the constants for the batch's device and for the style in its `normalization` key.

        NormalizeImage adds that key for every style but `db`. The first batch of a style is checked against
        the style's range. Later ones are not, since the check makes the host wait for the device.
        """
        images = batch["image"]
        styles = set(batch.get("normalization", ["db"]))
        if len(styles) > 1:
            raise InputError("BatchColorJitter needs all the images of a batch normalised in one style")
        style = styles.pop()
        if (style, images.device) not in self.colour_spaces:
            space = ColourSpace(style, images.device)
            if not space.is_in_range(images):
                raise InputError(
                    f"BatchColorJitter: `image` is not normalised in the style `{style}`; "
                    "use NormalizeImage, and keep the key `normalization` that it adds"
                )
            self.colour_spaces[style, images.device] = space
        return self.colour_spaces[style, images.device]
