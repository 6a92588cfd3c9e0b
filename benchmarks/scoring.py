"""A plain loop that builds shapely polygons for each pair, over labrig, on the 500 ICDAR 2015 test images."""

import numpy as np
from shapely import Polygon

from benchmarks.harness import SHARED, compare, need_shared, on_one_core, timed
from data.detection.formats.rows import read_rows
from experiment.tasks.documents.scoring import files_by_image
from structure.detection.icdar import match_all

Image = tuple[list[np.ndarray], list[bool], list[np.ndarray]]


def shared_area(one: np.ndarray, other: np.ndarray) -> float:
    return Polygon(one).intersection(Polygon(other)).area


def matched_plainly(truths: list[np.ndarray], ignored: list[bool], found: list[np.ndarray]) -> int:
    labels = [(one, skip) for one, skip in zip(truths, ignored, strict=True) if Polygon(one).is_valid]
    found = [one for one in found if Polygon(one).is_valid]
    free = [
        not any(skip and shared_area(truth, one) > Polygon(one).area / 2 for truth, skip in labels)
        for one in found
    ]
    overlaps = [
        [shared_area(truth, one) / Polygon(truth).union(Polygon(one)).area for one in found]
        for truth, _ in labels
    ]
    matched = 0
    for (_, skip), row in zip(labels, overlaps, strict=True):
        partners = [index for index, overlap in enumerate(row) if free[index] and overlap > 0.5 and not skip]
        for index in partners[:1]:
            free[index], matched = False, matched + 1
    return matched


def read_images() -> list[Image]:
    truths, results = (
        files_by_image(SHARED / f"reference/scoring/ic15_{name}.zip", "utf-8-sig")
        for name in ("gt", "pixellink")
    )
    images = []
    for key, (name, text) in truths.items():
        labels, found = (
            read_rows(text, name, 4, False, []),
            read_rows(results.get(key, ("", ""))[1], name, "any", True, []),
        )
        images.append(
            (
                [one.polygon for one in labels],
                [one.text == "###" for one in labels],
                [one.polygon for one in found],
            )
        )
    return images


if __name__ == "__main__":
    need_shared()
    on_one_core()
    images, counts = read_images(), set()
    compare(
        f"the plain loop over labrig, on {len(images)} images",
        timed(lambda: counts.add(sum(matched_plainly(*image) for image in images))),
        timed(lambda: counts.add(sum(len(one.matched) for one in match_all(*zip(*images, strict=True))))),
        3,
        "≥ 30",
    )
    if len(counts) > 1:
        raise SystemExit(f"the two disagree: {counts}")
