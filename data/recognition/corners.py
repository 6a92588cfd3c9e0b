"""Finding the corner of a labelled box that is the top left of its text, so that its crop is upright."""

from typing import Any

import cv2
import numpy as np

from concern.imaging.geometry import clockwise

# A side points left, so that a text along it would be upside down, if its `rightward_cosine` is below this.
LEFTWARD_COSINE = -0.7
LONG_ASPECT_RATIO = 2  # A box is long if one side is over this many times the other.
# The box of up to this many narrow characters may be taller than it is wide, so its shape shows no direction.
MAX_SHORT_TEXT = 2


def outlines_from_top_left(regions: list[dict[str, Any]], trusts_corners: bool = False) -> list[np.ndarray]:
    """Return the outline of each region of a page, with a box's corners clockwise from its text's top left.

    Each box is judged by its own corners, since the texts of one photo may run in different directions. A
    box that cannot be taken as it is starts with its side that points most to the right. Outlines that are
    not boxes stay as they are.

    Args:
        regions: The `poly` and the `text` of each region.
        trusts_corners: Whether the annotators start each box at its text's top left. Otherwise only a long
            box that starts with a long side, and is not upside down, is taken as it is.
    """
    outlines = []
    for region in regions:
        outline = outline_of(region)
        if len(outline) == 4 and not starts_at_top_left(outline, region["text"], trusts_corners):
            outline = start_rightwards(outline)
        outlines.append(outline)
    return outlines


def starts_at_top_left(box: np.ndarray, text: str, trusts_corners: bool) -> bool:
    """Return whether a box can be taken to run clockwise from the top left of its `text`."""
    if not is_clockwise(box):
        return False
    first_length, second_length = side_lengths(box)
    if trusts_corners:
        return len(text) <= MAX_SHORT_TEXT or first_length >= second_length
    is_long = len(text) > MAX_SHORT_TEXT and first_length > LONG_ASPECT_RATIO * second_length
    return is_long and rightward_cosine(box[1] - box[0]) > LEFTWARD_COSINE


def keeps_corner_order(region: dict[str, Any]) -> bool | None:
    """Return whether a region is a long box that runs clockwise from the start of a long side.

    The result is None if the region cannot show that: it is no box, it is short, or it is tall and starts
    with its top, as the box of a vertical text may.
    """
    box = outline_of(region)
    if len(box) != 4 or len(region["text"]) <= MAX_SHORT_TEXT:
        return None
    if not is_clockwise(box):
        return False
    first_length, second_length = side_lengths(box)
    if first_length > LONG_ASPECT_RATIO * second_length:
        return True
    if second_length > LONG_ASPECT_RATIO * first_length and not np.array_equal(box, start_rightwards(box)):
        return False
    return None


def outline_of(region: dict[str, Any]) -> np.ndarray:
    """Return a region's `poly` as an array of shape (n, 2)."""
    return np.asarray(region["poly"], np.float32).reshape(-1, 2)


def start_rightwards(box: np.ndarray) -> np.ndarray:
    """Return a box's four corners clockwise, starting with the side that points most to the right."""
    corners = box if cv2.isContourConvex(box) else clockwise(box[None])[0]
    if cv2.contourArea(corners, oriented=True) <= 0:
        corners = corners[::-1]
    sides = np.roll(corners, -1, axis=0) - corners
    first_index = np.argmax([rightward_cosine(side) for side in sides])
    return np.roll(corners, -first_index, axis=0)


def is_clockwise(box: np.ndarray) -> bool:
    """Return whether a box is convex, and its corners run clockwise on the image."""
    return cv2.contourArea(box, oriented=True) > 0 and cv2.isContourConvex(box)


def side_lengths(box: np.ndarray) -> tuple[float, float]:
    """Return the lengths of a box's first and second side."""
    return float(np.linalg.norm(box[1] - box[0])), float(np.linalg.norm(box[2] - box[1]))


def rightward_cosine(side: np.ndarray) -> float:
    """Return the cosine of the angle between a vector and the x axis, or 0 if the vector has no length."""
    return float(side[0] / max(np.linalg.norm(side), 1e-9))
