"""From pages' pixels to their regions with text, each page being turned upright first."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from concern.imaging.crops import straightened
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.finding import Finder
from experiment.tasks.documents.turning import turned, turned_points
from experiment.tasks.documents.upright import View, upright_view

if TYPE_CHECKING:
    from experiment.tasks.recognition.recognizer import Recognizer

log = logging.getLogger("labrig")


class Reader:
    """Threads may share one. Without `turn`, every page is read as it is given."""

    def __init__(self, finder: Finder, recognizer: "Recognizer", turn: bool) -> None:
        self.finder, self.recognizer, self.turn = finder, recognizer, turn

    def find(self, images: Sequence[np.ndarray], names: Sequence[str]) -> list[list[Region]]:
        found = self.finder.find(images, names, warn_if_sideways=not self.turn)
        return [self.read_page(*page) for page in zip(images, names, found, strict=True)]

    def read_page(self, image: np.ndarray, name: str, regions: list[Region]) -> list[Region]:
        view = View(image, 0, regions)
        if self.turn:
            view = upright_view(view, partial(self.view_at, image, name), self.recognizer)
        lines = [straightened(view.image, one.points) for one in view.regions]
        for number, line in enumerate(lines, 1):
            if doubt := self.recognizer.doubt_about(line):
                log.warning(f"region {number} of {name or 'the image'} {doubt}")
        turned_back = partial(turned_points, shape=view.image.shape, degrees=-view.rotation)
        return [
            Region(turned_back(region.points), region.score, text, text_score, view.rotation)
            for region, (text, text_score) in zip(view.regions, self.recognizer.read(lines), strict=True)
        ]

    def view_at(self, image: np.ndarray, name: str, rotation: int) -> View:
        pixels = turned(image, rotation)
        return View(pixels, rotation, self.finder.regions_of(pixels, name))
