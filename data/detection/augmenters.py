"""The augmenters of AugmentDetectionData, which have imgaug's names and meanings.

An augmenter touches no pixels. It only samples an affine transform for an image of a given size, so that
several transforms can be combined before the image is resampled. Wherever an argument is a pair of numbers, a
value is sampled uniformly from that range.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import Field, PositiveFloat

from concern.config.bounds import MAX_IMAGE_SIDE, Fraction, Side
from concern.imaging.geometry import rotation, scaling, shearing, translation

STRIDE = 32  # The sides of a detector's input are multiples of this.
MAX_ENLARGED_SIDE = 8192  # Without this limit in pixels, enlarging a thin strip could exhaust the memory.
MIN_PIXELS = 16  # Resize reads a number below this as a scale factor, and any other as a size in pixels.

Amount = float | tuple[float, float]
Factor = Annotated[float, Field(gt=0, lt=MIN_PIXELS)]
Sigma = Annotated[float, Field(ge=0, le=100)]
Pixels = Annotated[int, Field(ge=MIN_PIXELS, le=MAX_IMAGE_SIDE)]
Length = Side | tuple[Side, Side] | Literal["keep", "keep-aspect-ratio"]


class Move(NamedTuple):
    """An augmenter's transform: a 3 × 3 affine `matrix`, the size of the output, and a blur's sigma."""

    matrix: np.ndarray
    width: int
    height: int
    blur: float = 0.0


class Augmenter(Protocol):
    """The interface of the items in AugmentDetectionData's `augmenter_args`, such as Fliplr or Resize."""

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Sample the transform for one image, given the size that the earlier augmenters left it with."""


def sample_amount(amount: Amount, rng: np.random.Generator) -> float:
    """Return `amount` if it is a number, or a uniform random value between its ends if it is a pair."""
    return amount if isinstance(amount, int | float) else rng.uniform(min(amount), max(amount))


def resize_to(width: int, height: int, new_width: float, new_height: float) -> Move:
    """Return the transform that resizes an image. Each new side is rounded, and is at least one pixel."""
    new_width, new_height = max(round(new_width), 1), max(round(new_height), 1)
    return Move(scaling(new_width / width, new_height / height), new_width, new_height)


def limit_enlargement(width: int, height: int, new_width: float, new_height: float) -> tuple[float, float]:
    """Return `new_width` and `new_height`, reduced in proportion if they would enlarge the image too much.

    The long side is capped at MAX_ENLARGED_SIDE pixels, or at its original length if that is greater. Without
    the cap, resizing a thin strip by its short side could exhaust the memory.
    """
    excess = max(new_width, new_height) / max(MAX_ENLARGED_SIDE, width, height)
    return (new_width / excess, new_height / excess) if excess > 1 else (new_width, new_height)


def round_up_to_stride(length: float) -> int:
    """Return `length` rounded up to a multiple of 32, which a detector needs for the sides of its input.

    A tolerance absorbs floating-point error, so that 64.0000000001 gives 64 and not 96.
    """
    return math.ceil(length / STRIDE - 1e-9) * STRIDE


@dataclass
class Fliplr:
    """Mirror left and right.

    Args:
        p: The probability of mirroring.
    """

    p: Fraction = 1.0

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return a horizontal flip with probability `p`, and otherwise the identity transform."""
        mirror = translation(width, 0) @ scaling(-1, 1)
        return Move(mirror if rng.random() < self.p else np.eye(3), width, height)


class Flipud(Fliplr):
    """Mirror top and bottom."""

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return a vertical flip with probability `p`, and otherwise the identity transform."""
        mirror = translation(0, height) @ scaling(1, -1)
        return Move(mirror if rng.random() < self.p else np.eye(3), width, height)


@dataclass
class Rot90:
    """Rotate clockwise by a multiple of 90 degrees. Nothing is cropped or squeezed.

    Args:
        k: The number of quarter turns, or a range of such numbers that includes both ends.
    """

    k: int | tuple[int, int] = (0, 3)

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the transform for `k` quarter turns. An odd number swaps the image's width and height."""
        turns = self.k if isinstance(self.k, int) else int(rng.integers(min(self.k), max(self.k) + 1))
        new_width, new_height = (height, width) if turns % 2 else (width, height)
        turn = rotation(90 * turns).round()
        matrix = translation(new_width / 2, new_height / 2) @ turn @ translation(-width / 2, -height / 2)
        return Move(matrix, new_width, new_height)


@dataclass
class GaussianBlur:
    """Blur the image.

    Args:
        sigma: The standard deviation in pixels, or a range of it.
    """

    sigma: Sigma | tuple[Sigma, Sigma] = (0.0, 3.0)

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the identity transform with a blur, whose sigma is sampled if `sigma` is a range."""
        return Move(np.eye(3), width, height, sample_amount(self.sigma, rng))


@dataclass(kw_only=True)
class Affine:
    """Scale, shear, rotate and shift about the centre. The image keeps its width and height.

    Args:
        scale: The factor by which the size changes, or a range of it.
        rotate: The clockwise rotation in degrees, or a range of it.
        shear: The shear along x in degrees, or a range of it.
        translate_percent: The shift as a fraction of the width and of the height, or a range of it.
    """

    scale: PositiveFloat | tuple[PositiveFloat, PositiveFloat] = 1.0
    rotate: Amount = 0.0
    shear: Amount = 0.0
    translate_percent: Amount = 0.0

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return a transform that scales, shears, rotates and then shifts, each by a sampled amount."""
        scale = sample_amount(self.scale, rng)
        shift_x = sample_amount(self.translate_percent, rng)
        shift_y = sample_amount(self.translate_percent, rng)
        matrix = (
            translation(width * (0.5 + shift_x), height * (0.5 + shift_y))
            @ rotation(sample_amount(self.rotate, rng))
            @ shearing(sample_amount(self.shear, rng))
            @ scaling(scale, scale)
            @ translation(-width / 2, -height / 2)
        )
        return Move(matrix, width, height)


@dataclass
class Size:
    """A width and a height, each of which is pixels, a range of pixels, `keep` or `keep-aspect-ratio`."""

    width: Length = "keep"
    height: Length = "keep"


@dataclass
class Resize:
    """Resize the image.

    Args:
        size: A scale factor under 16, the side of a square in pixels, a range of either, or
            `{width, height}`.
    """

    size: Factor | Pixels | tuple[Factor, Factor] | tuple[Pixels, Pixels] | Size

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the transform that resizes an image of `width` × `height` as `self.size` specifies."""
        if not isinstance(self.size, Size):
            amount = sample_amount(self.size, rng)
            if amount < MIN_PIXELS:
                return resize_to(width, height, width * amount, height * amount)
            return resize_to(width, height, amount, amount)
        new_width = width if isinstance(self.size.width, str) else sample_amount(self.size.width, rng)
        new_height = height if isinstance(self.size.height, str) else sample_amount(self.size.height, rng)
        if self.size.width == "keep-aspect-ratio":
            new_width, new_height = limit_enlargement(width, height, width * new_height / height, new_height)
        elif self.size.height == "keep-aspect-ratio":
            new_width, new_height = limit_enlargement(width, height, new_width, height * new_width / width)
        return resize_to(width, height, new_width, new_height)


@dataclass
class ShortSide:
    """Scale the shorter side to `size`, and round the longer up to a multiple of 32.

    Args:
        size: The length of the shorter side, in pixels.
    """

    size: Pixels

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the transform that resizes an image's shorter side to `size`.

        The longer side is scaled in proportion, and then rounded up to a multiple of 32.
        """
        proportional_side = self.size * max(width, height) / min(width, height)
        long_side, short_side = limit_enlargement(width, height, proportional_side, self.size)
        if height < width:
            return resize_to(width, height, round_up_to_stride(long_side), short_side)
        return resize_to(width, height, short_side, round_up_to_stride(long_side))
