"""A close look at a detection dataset, for `labrig check --data`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import shapely

from concern.errors import InputError
from concern.imaging.geometry import area
from data.detection.formats.regions import IGNORED_TEXT
from data.files.images import read_header

if TYPE_CHECKING:
    from data.detection.dataset import ImageDataset


class LabelSurvey:
    """Reads every image and label. `errors` would stop a run; `notes` are problems that would not."""

    def __init__(self, dataset: "ImageDataset") -> None:
        self.errors: list[str] = []
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()
        self.heights: list[float] = []
        for index in range(len(dataset)):
            try:
                self.look_at(dataset, index)
            except InputError as error:
                self.errors.append(str(error))
        if self.counts["unusable"] and not self.heights:
            self.errors.append("no region can be used; check the order and the units of the coordinates")

    def look_at(self, dataset: "ImageDataset", index: int) -> None:
        path, source = Path(dataset.labels.images[index]), dataset.labels.sources[index]
        if read_header(path).turned:
            self.notes.append(f"{path}: has an EXIF rotation, and is read {dataset.orientations[index]}")
        height, width = dataset.image(index).shape[:2]
        regions = dataset.regions(index)
        self.counts.update({"images": 1, "without labels": int(not regions), "regions": len(regions)})
        for number, region in enumerate(regions):
            if region.text == IGNORED_TEXT:
                self.counts["ignored"] += 1
            elif fault := polygon_problem(region.polygon, width, height):
                place = (
                    f"{source}:{region.line}" if region.line else f"{source}: region {number} of {path.name}"
                )
                self.notes.append(f"{place}: the polygon {fault}")
                self.counts["unusable"] += 1
            else:
                self.heights.append(min(cv2.minAreaRect(region.polygon.astype(np.float32))[1]))

    def summary(self) -> list[str]:
        lines = [", ".join(f"{kind} {count}" for kind, count in self.counts.items())]
        if self.heights:
            low, middle, high = np.percentile(self.heights, [5, 50, 95])
            lines.append(
                f"text height in pixels: median {middle:.0f}, nine in ten from {low:.0f} to {high:.0f}"
            )
        return lines


def polygon_problem(polygon: np.ndarray, width: int, height: int) -> str | None:
    if len(polygon) < 3:
        return "has fewer than three points"
    if (polygon.max(axis=0) <= 0).any() or (polygon.min(axis=0) >= (width, height)).any():
        return f"lies outside the image of {width} × {height}"
    shape = shapely.Polygon([*polygon, polygon[0]])
    if shape.convex_hull.area >= 1 and not shape.is_valid:
        return "crosses itself"
    return "has no area" if area(polygon) < 1 else None
