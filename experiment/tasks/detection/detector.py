"""What every kind of detector does: from BGR images to regions. Nothing here needs torch."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from concern.roles import Process, Sample
from data.detection.augment import AugmentDetectionData
from data.processes.running import run_processes
from data.processes.warp import Warp
from structure.detection.representer import SegDetectorRepresenter

Size = tuple[int, int]  # width and height

BATCH_PIXELS = 4_000_000  # of the model's input; larger images go one at a time


@dataclass(frozen=True, eq=False)
class Region:
    """A piece of text on an image.

    Args:
        points: Its outline, as whole (x, y) pixels of shape (n, 2). A box's run clockwise from the
            top left of its text.
        score: The mean probability of text inside it.
        text: What it says, or None without a recogniser.
        text_score: The recogniser's confidence in `text`, from 0 to 1.
        rotation: The degrees by which its page was turned clockwise to be read: 0, 90, 180 or 270.
            `points` are on the page as it was given.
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
        self.preparing = threading.Lock()  # a user's process may keep state

    def size_for(self, width: int, height: int) -> Size:
        """The size at which the model sees such an image, unless `find` is given another."""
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
        """The regions of each 8-bit BGR image, in that image's own coordinates.

        Args:
            sizes: For each image, the size to which it is stretched for the model, in place of `size_for`'s.
            names: The `filename` that the processes are given.
        """
        count = len(images)
        jobs = zip(images, sizes or [None] * count, names or [""] * count, strict=True)
        samples = [self.prepare(*job) for job in jobs]
        found: list[list[Region]] = [[] for _ in samples]
        for batch in batches([shape_of(sample) for sample in samples]):
            outlines, scores = self.run([samples[index] for index in batch])
            for index, *pair in zip(batch, outlines, scores, strict=True):
                found[index] = [
                    Region(np.asarray(points).round().astype(np.int32), float(score))
                    for points, score in zip(*pair, strict=True)
                ]
        return found

    def prepare(self, image: np.ndarray, size: Size | None = None, name: str = "") -> Sample:
        processes, sample = self.processes, {"image": image, "filename": name, "data_id": name, "lines": []}
        if size:
            processes = [one for one in processes if not isinstance(one, AugmentDetectionData)]
            sample |= {
                "image": cv2.resize(image, size),
                "shape": image.shape[:2],
                "polys": [],
                "is_training": False,
            }
        elif not all(type(one).__module__.startswith("data.") for one in processes):
            sample["image"] = image.copy()  # a user's process may draw on it
        with self.preparing:
            return run_processes(processes, sample, np.random.default_rng(0))

    @abstractmethod
    def run(self, samples: list[Sample]) -> Any:
        """`(outlines per image, scores per image)`, for prepared samples of one size."""

    @abstractmethod
    def map_of(self, sample: Sample) -> np.ndarray:
        """The probability map that the representer would trace."""

    def can_tile(self) -> bool:
        """Whether `probability` and `trace` do what `find` does, which a user's own parts may not allow."""
        is_built_in = all(type(one).__module__.startswith("data.") for one in self.processes)
        if not is_built_in or type(self.representer).represent is not SegDetectorRepresenter.represent:
            return False
        return {64, 96} <= set(shape_of(self.prepare(np.zeros((64, 96, 3), np.uint8), (96, 64))))

    def probability(self, pixels: np.ndarray) -> np.ndarray:
        """The map of 8-bit BGR pixels, which are not resized."""
        size = (pixels.shape[1], pixels.shape[0])
        probability = self.map_of(self.prepare(pixels, size))
        return probability if probability.shape == pixels.shape[:2] else cv2.resize(probability, size)

    def trace(self, probability: np.ndarray, height: int, width: int) -> list[Region]:
        """A map's regions, on an image of this size."""
        candidates = zip(*self.representer.find(probability, height, width), strict=True)
        return [Region(points, score) for points, score in candidates if score >= self.representer.box_thresh]


def shape_of(sample: Sample) -> tuple[int, ...]:
    image = sample["image"]
    return tuple(image.shape if hasattr(image, "shape") else image.values.shape)


def batches(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[int]]:
    """Only images of one shape go together, since padding would change their maps."""
    alike = defaultdict(list)
    for index, shape in enumerate(shapes):
        alike[shape].append(index)
    for shape, indices in alike.items():
        most = max(3 * BATCH_PIXELS // int(np.prod(shape)), 1)
        yield from (indices[start : start + most] for start in range(0, len(indices), most))
