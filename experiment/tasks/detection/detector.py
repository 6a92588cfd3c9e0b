"""What every kind of detector does to turn BGR images into regions. Nothing here needs torch."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from concern.imaging.uint8_array import Uint8Array
from concern.roles import Process, Sample
from data.detection.augment import AugmentDetectionData
from data.processes.running import run_processes
from data.processes.warp import Warp
from experiment.catalogue import is_built_in
from structure.detection.representer import SegDetectorRepresenter

Size = tuple[int, int]  # The width comes first, and then the height.

BATCH_PIXELS = 4_000_000  # The most pixels in one input of the model. Larger images go one at a time.


@dataclass(frozen=True, eq=False)
class Region:
    """A piece of text on an image.

    Args:
        points: Its outline, as whole (x, y) pixels of shape (n, 2). A box's run clockwise from the top left
            of its text.
        score: The mean probability of text inside it.
        text: What it says, or None without a recogniser.
        text_score: The recogniser's confidence in `text`, from 0 to 1.
        rotation: The degrees by which its page was turned clockwise to be read: 0, 90, 180 or 270. `points`
            are on the page as it was given.
    """

    points: np.ndarray
    score: float
    text: str | None = None
    text_score: float | None = None
    rotation: int = 0

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Region)
            and (self.score, self.rotation) == (other.score, other.rotation)
            and (self.text, self.text_score) == (other.text, other.text_score)
            and np.array_equal(self.points, other.points)
        )


class Detector(ABC):
    """A model with its preprocessing and its representer. Threads may share one."""

    def __init__(self, processes: Sequence[Process], representer: Any) -> None:
        self.processes = processes
        self.representer = representer
        self.has_built_in_processes = all(is_built_in(type(process)) for process in processes)
        self.processes_lock = threading.Lock()  # A user's process may keep state.

    def size_for(self, width: int, height: int) -> Size:
        """Return the size at which the model sees an image of this size, unless `find` is given another."""
        blank = np.broadcast_to(np.uint8(0), (height, width, 3))
        sample: Sample = {"image": blank, "lines": [], "rng": np.random.default_rng(0)}
        for process in self.processes:
            if isinstance(process, AugmentDetectionData):
                sample = process.compose(sample)
        resized = Warp.of(sample["image"])
        return resized.width, resized.height

    def find(
        self, images: Sequence[np.ndarray], sizes: Sequence[Size | None] = (), names: Sequence[str] = ()
    ) -> list[list[Region]]:
        """Return the regions of each image, in that image's own coordinates.

        Args:
            images: 8-bit BGR.
            sizes: For each image, the size to which it is stretched for the model, in place of `size_for`'s.
            names: The `filename` that the processes are given.
        """
        count = len(images)
        jobs = zip(images, sizes or [None] * count, names or [""] * count, strict=True)
        samples = [self.prepare(*job) for job in jobs]
        regions: list[list[Region]] = [[] for _ in samples]
        for indices in group_into_batches([shape_of(sample) for sample in samples]):
            outlines_by_image, scores_by_image = self.run([samples[index] for index in indices])
            for index, outlines, scores in zip(indices, outlines_by_image, scores_by_image, strict=True):
                regions[index] = [
                    Region(np.asarray(points).round().astype(np.int32), float(score))
                    for points, score in zip(outlines, scores, strict=True)
                ]
        return regions

    def prepare(self, image: np.ndarray, size: Size | None = None, name: str = "") -> Sample:
        """Return the sample that the processes make of an 8-bit BGR image whose file is called `name`.

        With a `size`, the image is stretched to that in place of the processes' own resizing.
        """
        processes = self.processes
        sample: Sample = {"image": image, "filename": name, "data_id": name, "lines": []}
        if size:
            processes = [process for process in processes if not isinstance(process, AugmentDetectionData)]
            sample |= {
                "image": cv2.resize(image, size),
                "shape": image.shape[:2],
                "polys": [],
                "is_training": False,
            }
        elif not self.has_built_in_processes:
            sample["image"] = image.copy()  # A user's process may draw on the image.
        with self.processes_lock:
            return run_processes(processes, sample, np.random.default_rng(0))

    @abstractmethod
    def run(self, samples: list[Sample]) -> Any:
        """Return two lists for prepared samples of one size: each image's outlines, and their scores."""

    @abstractmethod
    def map_of(self, sample: Sample) -> np.ndarray:
        """Return the probability map that the representer would trace for a prepared sample."""

    def can_tile(self) -> bool:
        """Return whether an image can be run in tiles, as `probability` and `trace` together equal `find`.

        That is unknown with a process or a `represent` of the user's, and false if a process sets a size of
        its own.
        """
        has_built_in_tracing = type(self.representer).represent is SegDetectorRepresenter.represent
        if not (self.has_built_in_processes and has_built_in_tracing):
            return False
        return {64, 96} <= set(shape_of(self.prepare(np.zeros((64, 96, 3), np.uint8), (96, 64))))

    def probability(self, pixels: np.ndarray) -> np.ndarray:
        """Return the probability map of 8-bit BGR pixels, which the model sees at their own size."""
        size = (pixels.shape[1], pixels.shape[0])
        probability = self.map_of(self.prepare(pixels, size))
        return probability if probability.shape == pixels.shape[:2] else cv2.resize(probability, size)

    def trace(self, probability: np.ndarray, height: int, width: int) -> list[Region]:
        """Return the regions in a probability map, in the coordinates of an image of this size."""
        candidates = zip(*self.representer.find(probability, height, width), strict=True)
        return [Region(points, score) for points, score in candidates if score >= self.representer.box_thresh]


def shape_of(sample: Sample) -> tuple[int, ...]:
    """Return the shape of a prepared sample's image, which is an array, a tensor or a Uint8Array."""
    image = sample["image"]
    return tuple(image.values.shape if isinstance(image, Uint8Array) else image.shape)


def group_into_batches(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[int]]:
    """Yield the indices of images that can go through the model together, given the shape of each.

    Only images of one shape go together, since padding would change their maps.
    """
    indices_by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        indices_by_shape[shape].append(index)
    for shape, indices in indices_by_shape.items():
        batch_size = max(3 * BATCH_PIXELS // int(np.prod(shape)), 1)
        yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))
