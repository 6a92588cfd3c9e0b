"""The IDX files of MNIST and its relatives."""

import gzip
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from concern.errors import InputError
from concern.roles import Process, Sample
from data.classification.dataset import LabelledImages

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
GZIP_MARK = b"\x1f\x8b"
LARGEST_BYTES = 16 << 30
MOST_CLASSES = 100_000
CHUNK = 64 << 20


def read_idx(path: Path) -> np.ndarray:
    """Two zero bytes, the type, the number of dimensions, their big-endian sizes, and then the values."""
    try:
        with path.open("rb") as raw:
            # Detect gzip by content, since browsers unpack these files but keep `.gz` in the name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == GZIP_MARK else raw
            heading = file.read(4)
            if len(heading) < 4 or any(heading[:2]) or heading[2] not in TYPES or not 0 < heading[3] <= 4:
                raise InputError(f"{path} is not an IDX file")
            kind = np.dtype(TYPES[heading[2]])
            shape = [int.from_bytes(file.read(4)) for _ in range(heading[3])]
            if (size := math.prod(shape) * kind.itemsize) > LARGEST_BYTES:
                raise InputError(f"{path} claims {size:,} bytes, past the limit of {LARGEST_BYTES >> 30} GiB")
            values = bytearray()
            while len(values) <= size and (chunk := file.read(min(size + 1, CHUNK))):
                values += chunk
    except FileNotFoundError:
        raise InputError(f"there is no file {path.absolute()}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(values) != size or not size:
        state = "holds more than" if len(values) > size else "is cut short of"
        raise InputError(f"{path} {state} its {' × '.join(map(str, shape))} values; fetch it again")
    return np.frombuffer(values, kind).reshape(shape)


class IdxImages(LabelledImages):
    """Images and labels in a pair of IDX files, gzipped or not.

    Args:
        images: Bytes, as count × height × width, with a last dimension of 3 for RGB.
        labels: A whole number for each image, from 0.
        processes: What each sample passes through, in order.
        classes: A name for each number; by default the numbers up to the largest.
    """

    def __init__(
        self,
        images: Path,
        labels: Path,
        processes: Sequence[Process] = (),
        classes: Sequence[str] | None = None,
    ) -> None:
        pixels, numbers = read_idx(images), read_idx(labels)
        if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[3:] not in ((), (1,), (3,)):
            swapped = "; are `images` and `labels` swapped?" if numbers.ndim > 2 else ""
            raise InputError(
                f"{images} holds {pixels.dtype.name} of shape {pixels.shape}, not images{swapped}"
            )
        if numbers.shape != pixels.shape[:1] or numbers.dtype.kind == "f":
            raise InputError(f"{labels} must hold a whole number for each of the {len(pixels)} images")
        limit = len(classes) if classes else MOST_CLASSES
        if numbers.min() < 0 or int(numbers.max()) >= limit:
            fix = "; give `classes` a name for each" if classes else ""
            raise InputError(
                f"{labels} holds labels from {numbers.min()} to {numbers.max()}, "
                f"outside 0 to {limit - 1}{fix}"
            )
        names = classes or [str(number) for number in range(int(numbers.max()) + 1)]
        super().__init__(numbers.astype(np.int64), names, processes)
        self.pixels = pixels

    def load(self, index: int) -> Sample:
        conversion = cv2.COLOR_RGB2BGR if self.pixels.shape[3:] == (3,) else cv2.COLOR_GRAY2BGR
        return self.sample(index, cv2.cvtColor(self.pixels[index], conversion), f"image_{index}")
