"""A cache of decoded images, in memory that forked workers share."""

import mmap
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from concern.errors import InputError


class ImageCache:
    """Shared memory with room for every image of a dataset, as 8-bit BGR.

    Each image is decoded by the first process that needs it, and takes up memory only from then on.

    Args:
        sizes: The width and height of each image.
    """

    def __init__(self, sizes: Sequence[tuple[int, int]]) -> None:
        """Reserve shared memory for decoded BGR images, given each one's (width, height)."""
        self.sizes = np.array(sizes, np.int64)
        # The memory starts with a flag byte for each image, which is set once all its pixels are written.
        byte_counts = (3 * width * height for width, height in sizes)
        self.offsets = array("q", accumulate(byte_counts, initial=len(sizes)))
        try:
            self.memory = mmap.mmap(-1, max(self.offsets[-1], 1))
        except OSError:
            raise InputError(
                f"the decoded images need {self.offsets[-1] / 2**30:.1f} GiB of memory; remove `cache`"
            ) from None

    def get(self, index: int) -> np.ndarray | None:
        """Return a read-only view of a cached image, or None if it has not been cached yet."""
        if not self.memory[index]:
            return None
        image = self.view_of(index)
        image.flags.writeable = False
        return image

    def put(self, index: int, image: np.ndarray) -> None:
        """Copy an image into the cache. Two workers may do this at once, as they write the same bytes."""
        view = self.view_of(index)
        if image.shape == view.shape:  # The sizes differ if the file was replaced during the run.
            view[...] = image
            self.memory[index] = 1

    def view_of(self, index: int) -> np.ndarray:
        """Return the part of the shared memory that belongs to an image, shaped (height, width, 3)."""
        width, height = self.sizes[index]
        return np.ndarray((height, width, 3), np.uint8, self.memory, self.offsets[index])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the cache without its images, so that a spawned worker fills a separate cache."""
        return ImageCache, (self.sizes.tolist(),)
