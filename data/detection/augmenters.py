"""The augmenters of AugmentDetectionData, which have imgaug's names and meanings.

An augmenter touches no pixels. It only draws a transform for a canvas of a given size, so that several can be
multiplied together. Wherever an argument is a pair of numbers, a value is drawn uniformly from that range.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import Field, PositiveFloat

from concern.config.bounds import LARGEST_SIDE, Fraction, Side
from concern.imaging.geometry import rotation, scaling, shearing, translation

STRIDE = 32  # The sides of a detector's input are multiples of this.
LONGEST_ENLARGED = 8192  # Without this limit in pixels, a thin strip would be enlarged until memory runs out.
FEWEST_PIXELS = 16  # Resize takes a smaller number as a factor, and this or a larger one as pixels.

Amount = float | tuple[float, float]
Factor = Annotated[float, Field(gt=0, lt=FEWEST_PIXELS)]
Sigma = Annotated[float, Field(ge=0, le=100)]
Pixels = Annotated[int, Field(ge=FEWEST_PIXELS, le=LARGEST_SIDE)]
Length = Side | tuple[Side, Side] | Literal["keep", "keep-aspect-ratio"]


class Move(NamedTuple):
    """What an augmenter does: the affine `matrix`, the size of the canvas afterwards, and a blur's sigma."""

    matrix: np.ndarray
    width: int
    height: int
    blur: float = 0.0


class Augmenter(Protocol):
    """An item of `augmenter_args`."""

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Draw the transform for one image, whose canvas has this size so far."""


def draw_amount(amount: Amount, rng: np.random.Generator) -> float:
    """Return a number as it is, or a uniform draw from the range that a pair of numbers spans."""
    return amount if isinstance(amount, int | float) else rng.uniform(min(amount), max(amount))


def resize_to(width: int, height: int, new_width: float, new_height: float) -> Move:
    """Return the Move that stretches a canvas to a new size, which is rounded to at least one pixel."""
    new_width, new_height = max(round(new_width), 1), max(round(new_height), 1)
    return Move(scaling(new_width / width, new_height / height), new_width, new_height)


def limit_enlargement(width: int, height: int, new_width: float, new_height: float) -> tuple[float, float]:
    """Return an image's new width and height, scaled down together if they would enlarge it too far.

    The long side may reach LONGEST_ENLARGED pixels, or its original length if that is more.
    """
    excess = max(new_width, new_height) / max(LONGEST_ENLARGED, width, height)
    return (new_width / excess, new_height / excess) if excess > 1 else (new_width, new_height)


def round_up_to_stride(length: float) -> int:
    """Return `length` rounded up to a multiple of 32. One that passes a multiple by a float's error stays."""
    return math.ceil(length / STRIDE - 1e-9) * STRIDE


@dataclass
class Fliplr:
    """Mirror left and right.

    Args:
        p: The chance of mirroring.
    """

    p: Fraction = 1.0

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the transform that swaps left and right with the chance `p`, and otherwise the identity."""
        mirror = translation(width, 0) @ scaling(-1, 1)
        return Move(mirror if rng.random() < self.p else np.eye(3), width, height)


class Flipud(Fliplr):
    """Mirror top and bottom."""

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the transform that swaps top and bottom with the chance `p`, and otherwise the identity."""
        mirror = translation(0, height) @ scaling(1, -1)
        return Move(mirror if rng.random() < self.p else np.eye(3), width, height)


@dataclass
class Rot90:
    """Turn clockwise by quarters. The canvas turns too, so nothing is cut off or squeezed.

    Args:
        k: The number of quarter turns, or a range of such numbers that includes both ends.
    """

    k: int | tuple[int, int] = (0, 3)

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the transform for `k` quarter turns. An odd number swaps the canvas's width and height."""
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
        """Return a transform that moves nothing, and blurs by a drawn `sigma`."""
        return Move(np.eye(3), width, height, draw_amount(self.sigma, rng))


@dataclass(kw_only=True)
class Affine:
    """Scale, shear, rotate and shift about the centre. The canvas keeps its size.

    Args:
        scale: The factor by which the size changes, or a range of it.
        rotate: The clockwise turn in degrees, or a range of it.
        shear: The shear along x in degrees, or a range of it.
        translate_percent: The shift as a fraction of the width and of the height, or a range of it.
    """

    scale: PositiveFloat | tuple[PositiveFloat, PositiveFloat] = 1.0
    rotate: Amount = 0.0
    shear: Amount = 0.0
    translate_percent: Amount = 0.0

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return a transform that scales, shears, rotates and then shifts, each by a drawn amount."""
        scale = draw_amount(self.scale, rng)
        shift_x = draw_amount(self.translate_percent, rng)
        shift_y = draw_amount(self.translate_percent, rng)
        matrix = (
            translation(width * (0.5 + shift_x), height * (0.5 + shift_y))
            @ rotation(draw_amount(self.rotate, rng))
            @ shearing(draw_amount(self.shear, rng))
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
    """Change the size of the canvas.

    Args:
        size: A factor under 16, the side of a square in pixels, a range of either, or `{width, height}`.
    """

    size: Factor | Pixels | tuple[Factor, Factor] | tuple[Pixels, Pixels] | Size

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        """Return the transform that stretches a canvas of this size to the one that `size` describes."""
        if not isinstance(self.size, Size):
            amount = draw_amount(self.size, rng)
            if amount < FEWEST_PIXELS:
                return resize_to(width, height, width * amount, height * amount)
            return resize_to(width, height, amount, amount)
        new_width = width if isinstance(self.size.width, str) else draw_amount(self.size.width, rng)
        new_height = height if isinstance(self.size.height, str) else draw_amount(self.size.height, rng)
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
        """Return the transform that scales the canvas's shorter side to `size`, and the longer with it."""
        proportional_side = self.size * max(width, height) / min(width, height)
        long_side, short_side = limit_enlargement(width, height, proportional_side, self.size)
        if height < width:
            return resize_to(width, height, round_up_to_stride(long_side), short_side)
        return resize_to(width, height, short_side, round_up_to_stride(long_side))
