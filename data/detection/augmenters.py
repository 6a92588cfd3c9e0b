"""Random moves of a canvas, with imgaug's names and meanings. A pair of numbers is a uniform range."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import Field, PositiveFloat

from concern.config.bounds import LARGEST_SIDE, Fraction, Side
from concern.imaging.geometry import rotation, scaling, shearing, translation

Amount = float | tuple[float, float]
Factor = Annotated[float, Field(gt=0, lt=16)]
Sigma = Annotated[float, Field(ge=0, le=100)]
Pixels = Annotated[int, Field(ge=16, le=LARGEST_SIDE)]
Length = Side | tuple[Side, Side] | Literal["keep", "keep-aspect-ratio"]

STRIDE = 32
LONGEST_ENLARGED = 8192  # pixels; a thin strip would otherwise be enlarged until memory runs out


class Move(NamedTuple):
    """Where points go, the size of the canvas afterwards, and the sigma of any blur."""

    matrix: np.ndarray
    width: int
    height: int
    blur: float = 0.0


class Augmenter(Protocol):
    def move(self, width: int, height: int, rng: np.random.Generator) -> Move: ...


def pick(amount: Amount, rng: np.random.Generator) -> float:
    return amount if isinstance(amount, int | float) else rng.uniform(min(amount), max(amount))


def stretch(width: int, height: int, new_width: float, new_height: float) -> Move:
    new_width, new_height = max(round(new_width), 1), max(round(new_height), 1)
    return Move(scaling(new_width / width, new_height / height), new_width, new_height)


def capped(width: int, height: int, new_width: float, new_height: float) -> tuple[float, float]:
    """A size that one side's length has settled, reduced so that the long side is not enlarged too far."""
    excess = max(new_width, new_height) / max(LONGEST_ENLARGED, width, height)
    return (new_width / excess, new_height / excess) if excess > 1 else (new_width, new_height)


def rounded_up(length: float) -> int:
    """To the model's stride, forgiving the error of a float division."""
    return math.ceil(length / STRIDE - 1e-9) * STRIDE


@dataclass
class Fliplr:
    """Mirror left and right.

    Args:
        p: The chance of mirroring.
    """

    p: Fraction = 1.0

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        mirror = translation(width, 0) @ scaling(-1, 1)
        return Move(mirror if rng.random() < self.p else np.eye(3), width, height)


class Flipud(Fliplr):
    """Mirror top and bottom."""

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        mirror = translation(0, height) @ scaling(1, -1)
        return Move(mirror if rng.random() < self.p else np.eye(3), width, height)


@dataclass
class Rot90:
    """Turn clockwise by quarters. The canvas turns too, so nothing is cut off or squeezed.

    Args:
        k: The number of quarter turns, or a range of them.
    """

    k: int | tuple[int, int] = (0, 3)

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        turns = self.k if isinstance(self.k, int) else int(rng.integers(min(self.k), max(self.k) + 1))
        size = (height, width) if turns % 2 else (width, height)
        turn = rotation(90 * turns).round()
        return Move(
            translation(size[0] / 2, size[1] / 2) @ turn @ translation(-width / 2, -height / 2), *size
        )


@dataclass
class GaussianBlur:
    """Blur the image.

    Args:
        sigma: The standard deviation, in pixels.
    """

    sigma: Sigma | tuple[Sigma, Sigma] = (0.0, 3.0)

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        return Move(np.eye(3), width, height, pick(self.sigma, rng))


@dataclass(kw_only=True)
class Affine:
    """Scale, shear, rotate and shift about the centre. The canvas keeps its size.

    Args:
        scale: A factor.
        rotate: Degrees, clockwise.
        shear: Degrees, along x.
        translate_percent: A fraction of the width and height.
    """

    scale: PositiveFloat | tuple[PositiveFloat, PositiveFloat] = 1.0
    rotate: Amount = 0.0
    shear: Amount = 0.0
    translate_percent: Amount = 0.0

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        scale = pick(self.scale, rng)
        shift_x, shift_y = pick(self.translate_percent, rng), pick(self.translate_percent, rng)
        matrix = (
            translation(width * (0.5 + shift_x), height * (0.5 + shift_y))
            @ rotation(pick(self.rotate, rng))
            @ shearing(pick(self.shear, rng))
            @ scaling(scale, scale)
            @ translation(-width / 2, -height / 2)
        )
        return Move(matrix, width, height)


@dataclass
class Size:
    """A width and a height: pixels, a range of pixels, `keep` or `keep-aspect-ratio`."""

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
        if not isinstance(self.size, Size):
            amount = pick(self.size, rng)
            size = (width * amount, height * amount) if amount < 16 else (amount, amount)
            return stretch(width, height, *size)
        new_width = width if isinstance(self.size.width, str) else pick(self.size.width, rng)
        new_height = height if isinstance(self.size.height, str) else pick(self.size.height, rng)
        if self.size.width == "keep-aspect-ratio":
            new_width, new_height = capped(width, height, width * new_height / height, new_height)
        elif self.size.height == "keep-aspect-ratio":
            new_width, new_height = capped(width, height, new_width, height * new_width / width)
        return stretch(width, height, new_width, new_height)


@dataclass
class ShortSide:
    """Scale the shorter side to `size`, and round the longer up to a multiple of 32.

    Args:
        size: Pixels.
    """

    size: Pixels

    def move(self, width: int, height: int, rng: np.random.Generator) -> Move:
        longer, shorter = capped(
            width, height, self.size * max(width, height) / min(width, height), self.size
        )
        if height < width:
            return stretch(width, height, rounded_up(longer), shorter)
        return stretch(width, height, shorter, rounded_up(longer))
