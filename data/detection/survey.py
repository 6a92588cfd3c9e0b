"""Reading every image and label of a detection dataset, for `labrig check --data`."""

from collections import Counter
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
import shapely

from concern.errors import InputError
from concern.imaging.geometry import area
from data.detection.formats.regions import IGNORED_TEXT, LabelledRegion
from data.detection.labels import Labels
from data.detection.orientation import Orientations
from data.files.images import read_header


class SurveyedDataset(Protocol):
    """What a LabelSurvey needs of a dataset. ImageDataset has all of it."""

    labels: Labels
    orientations: Orientations

    def image(self, index: int) -> np.ndarray: ...

    def regions(self, index: int) -> list[LabelledRegion]: ...


class LabelSurvey:
    """The report of `labrig check --data`, made by decoding every image and checking every polygon.

    `errors` would stop a run, and `notes` are problems that would not.
    """

    def __init__(self, dataset: SurveyedDataset) -> None:
        """Check every image and label of `dataset`, and collect the findings for `labrig check --data`."""
        self.errors: list[str] = []
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()
        self.text_heights: list[float] = []
        for index in range(len(dataset.labels)):
            try:
                self.check_image(dataset, index)
            except InputError as error:
                self.errors.append(str(error))
        if self.counts["unusable"] and not self.text_heights:
            self.errors.append("no region can be used; check the order and the units of the coordinates")

    def check_image(self, dataset: SurveyedDataset, index: int) -> None:
        """Decode one image and count its regions. Note unusable polygons, and record the text heights."""
        path = Path(dataset.labels.images[index])
        label_file = dataset.labels.label_files[index]
        if read_header(path).is_turned:
            self.notes.append(f"{path}: has an EXIF rotation, and is read {dataset.orientations[index]}")
        height, width = dataset.image(index).shape[:2]
        regions = dataset.regions(index)
        self.counts.update({"images": 1, "without labels": int(not regions), "regions": len(regions)})
        for number, region in enumerate(regions):
            if region.text == IGNORED_TEXT:
                self.counts["ignored"] += 1
            elif problem := polygon_problem(region.polygon, width, height):
                place = region.line or f" region {number} of {path.name}"
                self.notes.append(f"{label_file}:{place}: the polygon {problem}")
                self.counts["unusable"] += 1
            else:
                _, sides, _ = cv2.minAreaRect(region.polygon.astype(np.float32))
                self.text_heights.append(min(sides))

    def summary(self) -> list[str]:
        """Return lines that give the counts of images and regions, and the usual height of the text."""
        lines = [", ".join(f"{kind} {count}" for kind, count in self.counts.items())]
        if self.text_heights:
            low, median, high = np.percentile(self.text_heights, [5, 50, 95])
            lines.append(
                f"text height in pixels: median {median:.0f}, nine in ten from {low:.0f} to {high:.0f}"
            )
        return lines


def polygon_problem(polygon: np.ndarray, width: int, height: int) -> str | None:
    """Return why training cannot use a polygon, as words that follow "the polygon", or None if it can."""
    if len(polygon) < 3:
        return "has fewer than three points"
    if (polygon.max(axis=0) <= 0).any() or (polygon.min(axis=0) >= (width, height)).any():
        return f"lies outside the image of {width} × {height}"
    shape = shapely.Polygon([*polygon, polygon[0]])
    if shape.convex_hull.area >= 1 and not shape.is_valid:
        return "crosses itself"
    return "has no area" if area(polygon) < 1 else None
