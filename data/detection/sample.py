"""The forms that a detection sample takes on its way to a batch."""

from typing import Any

import numpy as np

from concern.errors import InputError
from concern.imaging.geometry import transform
from concern.roles import Sample
from data.detection.formats.regions import IGNORED_TEXT
from data.processes.warp import Warp


def polys_of(sample: Sample) -> list[dict[str, Any]]:
    """The sample's `polys`. The first process to ask makes them from the dataset's `lines`."""
    if "polys" not in sample:
        if "lines" not in sample:
            raise InputError("the sample has no `lines`; augment and crop before MakeICDARData")
        image = Warp.of(sample["image"])
        sample["shape"] = (image.height, image.width)
        sample["polys"] = [
            {"points": as_points(line["poly"]), "ignore": line["text"] == IGNORED_TEXT, "text": line["text"]}
            for line in sample["lines"]
        ]
    return sample["polys"]


def moved(polys: list[dict[str, Any]], matrix: np.ndarray) -> list[dict[str, Any]]:
    return [{**poly, "points": transform(as_points(poly["points"]), matrix)} for poly in polys]


def as_points(points: Any) -> np.ndarray:
    return np.asarray(points, dtype=np.float64).reshape(-1, 2)


class MakeICDARData:
    """Leave `image`, `polygons`, `ignore_tags`, `shape`, `filename` and `is_training` in the sample."""

    def __call__(self, sample: Sample) -> Sample:
        polys = polys_of(sample)
        return {
            "image": sample["image"],
            "polygons": [as_points(poly["points"]) for poly in polys],
            "ignore_tags": np.array([poly["ignore"] for poly in polys], dtype=bool),
            "shape": np.array(sample["shape"]),
            "filename": sample.get("filename", sample.get("data_id")),
            "is_training": sample.get("is_training", True),
        }
