"""Decoded images, in memory that forked workers share."""

import mmap
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from concern.errors import InputError


class ImageCache:
    """Each image is decoded by the first process that needs it, and takes memory only from then on.

    Args:
        sizes: The width and height of each image.
    """

    def __init__(self, sizes: Sequence[tuple[int, int]]) -> None:
        self.sizes = np.array(sizes, np.int64)
        # The memory starts with a byte for each image, which is set once its pixels are whole.
        self.starts = array("q", accumulate((3 * one * other for one, other in sizes), initial=len(sizes)))
        try:
            self.memory = mmap.mmap(-1, max(self.starts[-1], 1))
        except OSError:
            raise InputError(
                f"the decoded images need {self.starts[-1] / 2**30:.1f} GiB of memory; remove `cache`"
            ) from None

    def get(self, index: int) -> np.ndarray | None:
        """The image itself, which is read-only."""
        if not self.memory[index]:
            return None
        image = self.place_of(index)
        image.flags.writeable = False
        return image

    def put(self, index: int, image: np.ndarray) -> None:
        """Two workers may do this at once, but they write the same bytes."""
        if image.shape == (place := self.place_of(index)).shape:  # the file may have been replaced
            place[...] = image
            self.memory[index] = 1

    def place_of(self, index: int) -> np.ndarray:
        width, height = self.sizes[index]
        return np.ndarray((height, width, 3), np.uint8, self.memory, self.starts[index])

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is not forked fills a cache of its own."""
        return ImageCache, (self.sizes.tolist(),)
