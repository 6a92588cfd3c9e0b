"""Numeric types with a valid range, for constructor annotations, in addition to pydantic's."""

from typing import Annotated

from pydantic import Field

MAX_IMAGE_SIDE = 32_000  # OpenCV's warps address pixels with 16-bit integers.

Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]  # an image's width or height, in pixels
ShrinkRatio = Annotated[float, Field(gt=0, lt=1)]
