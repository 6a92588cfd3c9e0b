"""Joining a page's regions into lines, and cutting a region into words."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from concern.imaging.direction import has_right_to_left, runs_right_to_left, word_order
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.writer import PageResult
from experiment.tasks.documents.spoken_lines import spoken_lines
from experiment.tasks.documents.turning import turn_points
from structure.detection.representer import clockwise


class Box(NamedTuple):
    """An axis-aligned rectangle, in integer pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, outlines: Sequence[np.ndarray]) -> "Box":
        """Return the smallest box that holds all points of these outlines."""
        points = np.concatenate(outlines).round().astype(int)
        return cls(*points.min(axis=0).tolist(), *points.max(axis=0).tolist())


def lines_of(result: PageResult) -> list[list[Region]]:
    """Return the page's lines in reading order.

    Each line is a list of the regions that are side by side when the page is upright.
    """
    upright = [turn_points(region.points, result.image.shape, region.rotation) for region in result.regions]
    texts = [region.text or "" for region in result.regions]
    return [[result.regions[index] for index in line] for line in spoken_lines(upright, texts)]


def words_of(region: Region) -> Iterator[tuple[str, Box]]:
    """Yield each word of a region's text with its box.

    The boxes are estimates, which assume that all characters are equally wide.
    """
    text = printable(region.text)
    corners = corners_of(region)
    starts, ends = corners[[0, 3]], corners[[1, 2]]  # These are the left edge and the right edge of the text.
    for word, span in printed_spans(text):
        sides = np.concatenate([starts + (ends - starts) * place / len(text) for place in span])
        yield word, Box.around([sides.clip(region.points.min(axis=0), region.points.max(axis=0))])


def printed_spans(text: str) -> list[tuple[str, tuple[int, int]]]:
    """Return each word of a line, with its start and its end in characters from the left of the print."""
    if not has_right_to_left(text):
        return [(word[0], word.span()) for word in re.finditer("[^ ]+", text)]
    words = text.split(" ")
    spans, start = {}, 0
    for index in word_order(words, runs_right_to_left(text)):
        spans[index] = (start, start + len(words[index]))
        start += len(words[index]) + 1
    return [(word, spans[index]) for index, word in enumerate(words) if word]


def corners_of(region: Region) -> np.ndarray:
    """Return a region's four corners, clockwise from the top left of its text.

    The corners of a curved outline are those of the smallest rectangle around it.
    """
    if len(region.points) == 4:
        return region.points
    about_origin = (0, 0)
    upright = turn_points(region.points, about_origin, region.rotation).astype(np.float32)
    corners = clockwise(cv2.boxPoints(cv2.minAreaRect(upright))[None])[0]
    return turn_points(corners, about_origin, -region.rotation)
