"""The labels of a whole detection dataset, stored in a few flat arrays."""

from array import array
from collections.abc import Iterable

import numpy as np

from data.detection.formats.regions import LabelledImage, LabelledRegion
from data.packed import PackedStrings

SAMPLED_BOXES = 100  # This many boxes show in which order a dataset lists its corners.


class Labels:
    """The paths of a dataset's images and their labelled regions, packed into flat arrays.

    There is no Python object per label. Reading an object changes its reference count, so copy-on-write would
    give each forked worker a copy of all the labels. The regions of image `i` are those from `region_ends[i]`
    up to `region_ends[i + 1]`, and `coordinate_ends` divides the coordinates among the regions in the same
    way.
    """

    def __init__(self, labelled_images: Iterable[LabelledImage]) -> None:
        """Pack the images' paths and labelled regions into flat arrays, which forked workers can share."""
        self.images = PackedStrings()
        self.label_files = PackedStrings()
        self.region_ends = array("q", [0])
        self.texts = PackedStrings()
        self.line_numbers = array("q")
        self.coordinate_ends = array("q", [0])
        self.coordinates = array("f")
        for labelled_image in labelled_images:
            self.images.append(str(labelled_image.image))
            self.label_files.append(str(labelled_image.source))
            for region in labelled_image.regions:
                self.coordinates.extend(region.polygon.ravel().tolist())
                self.coordinate_ends.append(len(self.coordinates))
                self.texts.append(region.text)
                self.line_numbers.append(region.line)
            self.region_ends.append(len(self.line_numbers))

    def untangle_boxes(self) -> bool:
        """Swap the last two corners of each box that crosses itself, if most boxes do. Return True if so.

        Such a dataset lists the corners row by row: top left, top right, bottom left and bottom right.
        """
        coordinates = np.frombuffer(self.coordinates, np.float32)
        ends = np.frombuffer(self.coordinate_ends, np.int64)
        starts = ends[:-1][np.diff(ends) == 8]

        def is_crossed(box_starts: np.ndarray) -> np.ndarray:
            """Return whether each box is convex once its last two corners are swapped."""
            corners = coordinates[box_starts[:, None] + [0, 1, 2, 3, 6, 7, 4, 5]].reshape(-1, 4, 2) @ (1, 1j)
            sides = np.roll(corners, -1, axis=1) - corners
            turns = (sides.conj() * np.roll(sides, -1, axis=1)).imag
            return np.abs(np.sign(turns).sum(axis=1)) == 4

        sampled_starts = starts[:SAMPLED_BOXES]
        if is_crossed(sampled_starts).sum() <= max(len(sampled_starts) / 2, 1):
            return False
        crossed_starts = starts[is_crossed(starts)][:, None]
        coordinates[crossed_starts + np.arange(4, 8)] = coordinates[crossed_starts + np.array([6, 7, 4, 5])]
        return True

    def mend_crossed_boxes(self) -> int:
        """Reorder the corners of each box that crosses itself only by their order. Return how many did.

        Reordered, they must be nearly a parallelogram. Otherwise a coordinate may be mistyped instead, which
        `labrig check --data` names.
        """
        points = np.frombuffer(self.coordinates, np.complex64)
        ends = np.frombuffer(self.coordinate_ends, np.int64) // 2
        starts = ends[:-1][np.diff(ends) == 4][:, None]
        count = 0
        for order in ([0, 1, 3, 2], [0, 2, 1, 3]):
            corners = points[starts + order]
            sides = np.roll(corners, -1, axis=1) - corners
            length = np.abs(sides).max(axis=1)
            areas = np.abs((sides.conj() * np.roll(sides, -1, axis=1)).imag).min(axis=1)
            # Opposite sides differ by less than half the box's height, which is its area over its length.
            is_box = np.abs(sides[:, 0] + sides[:, 2]) * length < areas / 2
            points[starts[is_box] + np.arange(4)] = corners[is_box]
            count += int(is_box.sum())
        return count

    def uncross_polygons(self) -> int:
        """Reorder the points of each outline of more than four that crosses itself. Return how many did."""
        points = np.frombuffer(self.coordinates, np.complex64)
        ends = np.frombuffer(self.coordinate_ends, np.int64) // 2
        sizes = np.diff(ends)
        is_polygon = sizes > 4
        if not is_polygon.any():
            return 0
        import shapely  # A dataset of boxes opens without it.

        corners = points[np.repeat(is_polygon, sizes)].view(np.float32).reshape(-1, 2)
        rings = shapely.linearrings(corners, indices=np.arange(is_polygon.sum()).repeat(sizes[is_polygon]))
        regions = np.flatnonzero(is_polygon)[~shapely.is_simple(rings)]
        return sum(uncross(points[ends[region] : ends[region + 1]]) for region in regions)

    def __len__(self) -> int:
        return len(self.images)

    def regions(self, image_index: int) -> list[LabelledRegion]:
        """Return the labelled regions of one image, as new objects."""
        regions = []
        for index in range(self.region_ends[image_index], self.region_ends[image_index + 1]):
            coordinates = self.coordinates[self.coordinate_ends[index] : self.coordinate_ends[index + 1]]
            polygon = np.array(coordinates, np.float64).reshape(-1, 2)
            regions.append(LabelledRegion(polygon, self.texts[index], self.line_numbers[index]))
        return regions

    def as_bytes(self, image_index: int) -> bytes:
        """Return the outlines and texts of one image's regions as bytes, for the dataset's fingerprint."""
        first, last = self.region_ends[image_index], self.region_ends[image_index + 1]
        coordinates = self.coordinates[self.coordinate_ends[first] : self.coordinate_ends[last]]
        texts = [self.texts[index] for index in range(first, last)]
        return coordinates.tobytes() + ascii(texts).encode()

    def has_only_texts(self, *texts: str) -> bool:
        """Return whether the dataset has at least one region, and every region's text is one of `texts`."""
        region_count = len(self.texts)
        return region_count > 0 and all(self.texts[index] in texts for index in range(region_count))


def uncross(points: np.ndarray) -> bool:
    """Reverse, in place, the points between any two sides that cross, and return whether there were any.

    The points are complex numbers. This undoes a loop that a hand has drawn, and turns a lower edge that was
    listed in the direction of the upper one. Each reversal shortens the outline, so the search ends.
    """
    has_changed = False
    first = 0
    while first < len(points):
        starts = points.astype(np.complex128)
        sides = np.roll(starts, -1) - starts
        offsets = starts - starts[first]
        # Two sides cross if the ends of each lie on opposite sides of the other.
        across_first = (sides[first].conj() * offsets).imag * (sides[first].conj() * (offsets + sides)).imag
        across_others = (sides.conj() * offsets).imag * (sides.conj() * (offsets - sides[first])).imag
        crossed_sides = np.flatnonzero(((across_first < 0) & (across_others < 0))[first + 2 :]) + first + 2
        if crossed_sides.size:
            between = slice(first + 1, crossed_sides[0] + 1)
            points[between] = points[between][::-1]
            has_changed, first = True, 0
        else:
            first += 1
    return has_changed
