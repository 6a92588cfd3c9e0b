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
from data.processes.colour import GREY

GREY_AXIS_CROSS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)  # the cross product with it
OVERSHOOT = 64  # grey levels by which an earlier process may have left the range of pixels


class ColourSpace:
    """The constants of a style of normalisation, on a device and in the order of that style's channels."""

    def __init__(self, style: str, device: torch.device) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values.tolist(), dtype=torch.float32, device=device)

        channels, means, stds = NORMALIZATIONS[style]
        self.means, self.stds = (tensor(np.broadcast_to(one[:, 0], (3, 1))) for one in (means, stds))
        self.black, self.white = (((level - self.means) / self.stds)[..., None] for level in (0, 255))
        self.identity, self.grey = tensor(np.eye(3)), tensor(GREY[None, channels])
        self.cross = tensor(GREY_AXIS_CROSS[channels, channels])

    def holds(self, images: Tensor) -> bool:
        slack = OVERSHOOT / self.stds[..., None]
        return not ((images < self.black - slack) | (images > self.white + slack)).any()


@dataclass(kw_only=True)
class BatchColorJitter:
    """ColorJitter for `train.device_processes`: it changes each normalised `image` of a batch in its own way.

    Args:
        brightness: The factor is drawn from 1 ± this.
        contrast: The same, about the image's mean.
        saturation: The same, about each pixel's grey.
        hue: The most that colours turn about the grey axis, as a fraction of a full turn.
    """

    brightness: Fraction = 0.125
    contrast: Fraction = 0.0
    saturation: Fraction = 0.5
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    takes_batches = True

    def __post_init__(self) -> None:
        self.spaces: dict[tuple[str, torch.device], ColourSpace] = {}

    def __call__(self, batch: Any) -> Any:
        images = batch.get("image") if isinstance(batch, Mapping) else None
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.shape[1:-2] == (3,)):
            raise InputError(
                "BatchColorJitter needs a batch whose `image` is a stack from NormalizeImage; "
                "it belongs under `train.device_processes`, and ColorJitter under a dataset's `processes`"
            )
        space = self.space_of(batch)
        matrix, shift = self.draw(images, space)
        # The same map, between normalised values.
        shift = (shift + (matrix * space.means.T).sum(2, keepdim=True) - space.means) / space.stds
        matrix = matrix * (space.stds.T / space.stds)
        # A matrix product this thin would leave most of each of a GPU's tiles empty.
        weights, planes = matrix[..., None].split(1, dim=2), images.split(1, dim=1)
        changed = torch.addcmul(shift[..., None], weights[0], planes[0])
        changed.addcmul_(weights[1], planes[1]).addcmul_(weights[2], planes[2])
        return {**batch, "image": changed.clamp_(space.black, space.white).to(images.dtype)}

    def draw(self, images: Tensor, space: ColourSpace) -> tuple[Tensor, Tensor]:
        """For each image, the 3 × 3 matrix and the 3 × 1 shift that change its pixels."""

        def uniform(middle: float, spread: float) -> Tensor:
            return space.grey.new_empty(len(images), 1, 1).uniform_(middle - spread, middle + spread)

        brightness = uniform(1, self.brightness)
        matrix = torch.lerp(space.grey, space.identity, uniform(1, self.saturation))
        shift = torch.zeros_like(brightness)
        if self.hue:
            angle = uniform(0, 2 * math.pi * self.hue)
            matrix = matrix @ (
                angle.cos() * space.identity + (1 - angle.cos()) / 3 + angle.sin() * space.cross
            )
        if self.contrast:
            contrast = uniform(1, self.contrast)
            mean = images.mean((2, 3))[..., None] * space.stds + space.means
            matrix, shift = contrast * matrix, (1 - contrast) * (mean * space.grey.T).sum(1, keepdim=True)
        return brightness * matrix, brightness * shift

    def space_of(self, batch: Any) -> ColourSpace:
        images, styles = batch["image"], set(batch.get("normalization", ["db"]))
        if len(styles) > 1:
            raise InputError("BatchColorJitter needs all the images of a batch normalised in one style")
        key = styles.pop(), images.device
        if key not in self.spaces:  # only the first batch is looked at, since that waits for the device
            space = ColourSpace(*key)
            if not space.holds(images):
                raise InputError(
                    f"BatchColorJitter: `image` is not normalised in the style `{key[0]}`; "
                    "use NormalizeImage, and keep the key `normalization` that it adds"
                )
            self.spaces[key] = space
        return self.spaces[key]
