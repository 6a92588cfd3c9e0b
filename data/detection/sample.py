"""The three forms of a detection sample's labels, named as in DB (the DBNet authors' project).

The dataset gives `lines`, a list of dicts with `poly` and `text`. Augmentation and cropping work on `polys`,
a list of dicts with `points`, `ignore` and `text`. MakeICDARData turns those into `polygons`, a list of
arrays, and `ignore_tags`.
"""

from typing import Any

import numpy as np

from concern.errors import InputError
from concern.imaging.geometry import transform
from concern.roles import Sample
from data.detection.formats.regions import IGNORED_TEXT
from data.processes.base import SampleProcess
from data.processes.warp import Warp

Poly = dict[str, Any]  # This is one item of a sample's `polys`, with `points`, `ignore` and `text`.


def polys_of(sample: Sample) -> list[Poly]:
    """Return the sample's polygon labels, `polys`, creating them from the dataset's `lines` on first use.

    Creating them also adds `shape` to the sample: the height and width of its image before any augmentation.
    """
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


def transform_polys(polys: list[Poly], matrix: np.ndarray) -> list[Poly]:
    """Return copies of the polygon labels, with their points transformed by a 3 × 3 affine matrix."""
    return [{**poly, "points": transform(as_points(poly["points"]), matrix)} for poly in polys]


def as_points(points: Any) -> np.ndarray:
    """Return coordinates, flat or in pairs, as a float64 array of shape (n, 2)."""
    return np.asarray(points, dtype=np.float64).reshape(-1, 2)


class MakeICDARData(SampleProcess):
    """Reduce a sample to `image`, `polygons`, `ignore_tags`, `shape`, `filename` and `is_training`."""

    def __call__(self, sample: Sample) -> Sample:
        """Return a new sample with the labels as `polygons` and `ignore_tags`.

        The target maps and the measurer need the labels in this form. Keys that only augmentation needs, and
        any others that are not copied below, are dropped.
        """
        polys = polys_of(sample)
        return {
            "image": sample["image"],
            "polygons": [as_points(poly["points"]) for poly in polys],
            "ignore_tags": np.array([poly["ignore"] for poly in polys], dtype=bool),
            "shape": np.array(sample["shape"]),
            "filename": sample.get("filename", sample.get("data_id")),
            "is_training": sample.get("is_training", True),
        }
