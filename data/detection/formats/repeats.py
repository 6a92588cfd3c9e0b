"""Images that have several entries in one file of labels."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from data.detection.formats.regions import LabelledImage, LabelledRegion


def join_repeated_images(entries: Iterable[LabelledImage], problems: list[str]) -> list[LabelledImage]:
    """Return the entries, with those that hold different regions of one image joined into the first.

    Each entry would otherwise teach that the text of the other entries is background. Identical entries stay
    apart, since they make an image count several times. If two entries label the same text differently, a
    message is added to `problems`.
    """
    entries = list(entries)
    indices_by_image: dict[Path, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        indices_by_image[entry.image].append(index)
    entries_by_index = dict(enumerate(entries))
    for image, indices in indices_by_image.items():
        if len(indices) == 1:
            continue
        parts = list({labels_of(entries[index]): entries[index].regions for index in indices}.values())
        if len(parts) == 1:
            continue
        first_entry = entries[indices[0]]
        if any(has_shared_region(*pair) for pair in combinations(parts, 2)):
            problems.append(
                f"{first_entry.source}: {image} has several entries that label the same text differently; "
                "keep one"
            )
        regions = [region for part in parts for region in part]
        entries_by_index[indices[0]] = replace(first_entry, regions=regions)
        for index in indices[1:]:
            del entries_by_index[index]
    return list(entries_by_index.values())


def labels_of(entry: LabelledImage) -> frozenset[tuple[bytes, str]]:
    """Return the outlines and texts of an entry's regions, in a form that can be compared and hashed."""
    return frozenset((region.polygon.tobytes(), region.text) for region in entry.regions)


def has_shared_region(first: list[LabelledRegion], second: list[LabelledRegion]) -> bool:
    """Return whether the bounding boxes of a region in `first` and one in `second` have an IoU above 0.5."""
    for first_region in first:
        for second_region in second:
            polygons = (first_region.polygon, second_region.polygon)
            starts = np.array([polygon.min(axis=0) for polygon in polygons])
            ends = np.array([polygon.max(axis=0) for polygon in polygons])
            overlap = (ends.min(axis=0) - starts.max(axis=0)).clip(0).prod()
            if 3 * overlap > (ends - starts).prod(axis=1).sum():
                return True
    return False
