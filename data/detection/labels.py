"""A whole dataset's labels in a few flat arrays.

Reading a Python object changes its reference count, so forked workers would end up with a copy of each label.
"""

from array import array
from collections.abc import Iterable

import numpy as np

from data.detection.formats.regions import LabelledImage, Region
from data.packed import PackedStrings


class Labels:
    def __init__(self, items: Iterable[LabelledImage]) -> None:
        self.images, self.sources, self.texts = PackedStrings(), PackedStrings(), PackedStrings()
        self.coordinates, self.lines = array("f"), array("q")
        self.region_ends, self.coordinate_ends = array("q", [0]), array("q", [0])
        for item in items:
            self.images.append(str(item.image))
            self.sources.append(str(item.source))
            for region in item.regions:
                self.coordinates.extend(region.polygon.ravel().tolist())
                self.coordinate_ends.append(len(self.coordinates))
                self.texts.append(region.text)
                self.lines.append(region.line)
            self.region_ends.append(len(self.lines))

    def __len__(self) -> int:
        return len(self.images)

    def regions(self, image: int) -> list[Region]:
        ends = self.coordinate_ends
        return [
            Region(
                np.array(self.coordinates[ends[i] : ends[i + 1]], np.float64).reshape(-1, 2),
                self.texts[i],
                self.lines[i],
            )
            for i in range(self.region_ends[image], self.region_ends[image + 1])
        ]

    def all_among(self, *texts: str) -> bool:
        return bool(self.lines) and all(self.texts[index] in texts for index in range(len(self.texts)))
