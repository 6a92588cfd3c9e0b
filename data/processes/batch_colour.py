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
OVERSHOOT = 64  # An earlier data process may push pixels this many grey levels below 0 or above 255.


class ColourSpace:
    """The constant tensors that BatchColorJitter needs for images normalised in one `style`, such as `db`.

    The tensors are on `device`, and have the channel order of that style (BGR or RGB).
    """

    def __init__(self, style: str, device: torch.device) -> None:
        """Put on `device` the colour constants for images normalised in `style`, such as `imagenet`."""

        def to_tensor(values: np.ndarray) -> Tensor:
            """Return an array as a float32 tensor on `device`."""
            return torch.tensor(values.tolist(), dtype=torch.float32, device=device)

        channels, means, stds = NORMALIZATIONS[style]
        self.means = to_tensor(np.broadcast_to(means[:, 0], (3, 1)))
        self.stds = to_tensor(np.broadcast_to(stds[:, 0], (3, 1)))
        # These are the normalised values of the pixel levels 0 and 255, with shape (3, 1, 1).
        self.black = ((0 - self.means) / self.stds)[..., None]
        self.white = ((255 - self.means) / self.stds)[..., None]
        self.identity = to_tensor(np.eye(3))
        self.grey_weights = to_tensor(GREY_WEIGHTS[None, channels])
        self.grey_axis_cross = to_tensor(GREY_AXIS_CROSS[channels, channels])

    def is_in_range(self, images: Tensor) -> bool:
        """Return whether undoing the normalisation of `images`, (N, 3, H, W), gives pixels of about 0 to 255.

        False shows that the images were normalised in some other way. True does not prove the opposite.
        """
        slack = OVERSHOOT / self.stds[..., None]
        return not ((images < self.black - slack) | (images > self.white + slack)).any()


@dataclass(kw_only=True)
class BatchColorJitter:
    """ColorJitter for `train.device_processes`. Each normalised `image` gets its own random change.

    Args:
        brightness: The brightness is multiplied by a factor within 1 ± this value.
        contrast: The distance from the image's mean grey is multiplied by a factor within 1 ± this value.
        saturation: Each pixel's distance from its own grey is multiplied by a factor within 1 ± this value.
        hue: The largest rotation of the hue, as a fraction of the full colour circle.
    """

    brightness: Fraction = 0.125
    contrast: Fraction = 0.0
    saturation: Fraction = 0.5
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    def __post_init__(self) -> None:
        """Start an empty cache of colour constants, by normalisation style and device."""
        self.colour_spaces: dict[tuple[str, torch.device], ColourSpace] = {}

    def __call__(self, batch: Any) -> Any:
        """Return a copy of the batch with random colour changes to `image`, of shape (N, 3, H, W)."""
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
        # This computes matrix @ pixel + shift a channel at a time, since a 3 × 3 matmul uses a GPU poorly.
        weights = matrix[..., None].split(1, dim=2)
        planes = images.split(1, dim=1)
        new_images = torch.addcmul(shift[..., None], weights[0], planes[0])
        new_images.addcmul_(weights[1], planes[1]).addcmul_(weights[2], planes[2])
        return {**batch, "image": new_images.clamp_(space.black, space.white).to(images.dtype)}

    def draw_colour_transforms(self, images: Tensor, space: ColourSpace) -> tuple[Tensor, Tensor]:
        """Return a random affine colour transform, `(matrix, shift)`, for each of N normalised images.

        A pixel with values from 0 to 255 becomes `matrix @ pixel + shift`. `matrix` has shape (N, 3, 3), and
        `shift` broadcasts to (N, 3, 1). `space` has the constants for the images' normalisation.
        """

        def draw_uniform(middle: float, spread: float) -> Tensor:
            """Return a random number within `middle` ± `spread` for each image, with shape (N, 1, 1)."""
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
        """Return the cached colour constants for the batch's device and style of normalisation.

        NormalizeImage puts the style in the key `normalization`, unless it is the default, `db`. Raise an
        InputError if the batch mixes styles, or if its values are out of range for its style. The range is
        checked only for the first batch of each style, since the check needs a GPU sync.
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
