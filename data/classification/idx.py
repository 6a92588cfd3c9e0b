"""The classification dataset for the IDX files of MNIST and its relatives."""

import gzip
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from concern.errors import InputError
from concern.roles import Process, Sample
from data.classification.dataset import LabelledImages

DTYPES_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
GZIP_MARK = b"\x1f\x8b"
MAX_IDX_BYTES = 16 << 30
MAX_CLASSES = 100_000
CHUNK_BYTES = 64 << 20


def read_idx(path: Path) -> np.ndarray:
    """Return the array in an IDX file, gzipped or not, or raise an InputError if the file is damaged.

    IDX is the format of MNIST. A file has two zero bytes, a byte for the dtype, a byte for the number of
    dimensions, the size of each dimension as a 4-byte big-endian integer, and then the values.
    """
    try:
        with path.open("rb") as raw_file:
            # The content shows whether it is gzipped, since browsers unpack such files but keep their `.gz`.
            file = gzip.GzipFile(fileobj=raw_file) if raw_file.peek(2)[:2] == GZIP_MARK else raw_file
            header = file.read(4)
            if (
                len(header) < 4
                or any(header[:2])
                or header[2] not in DTYPES_BY_CODE
                or not 0 < header[3] <= 4
            ):
                raise InputError(f"{path} is not an IDX file")
            dtype = np.dtype(DTYPES_BY_CODE[header[2]])
            shape = [int.from_bytes(file.read(4)) for _ in range(header[3])]
            size = math.prod(shape) * dtype.itemsize
            if size > MAX_IDX_BYTES:
                raise InputError(f"{path} claims {size:,} bytes, past the limit of {MAX_IDX_BYTES >> 30} GiB")
            # Reading in chunks keeps a damaged header from allocating all the memory that it claims.
            content = bytearray()
            while len(content) <= size and (chunk := file.read(min(size + 1, CHUNK_BYTES))):
                content += chunk
    except FileNotFoundError:
        raise InputError(f"there is no file {path.absolute()}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) != size or not size:
        mismatch = "holds more than" if len(content) > size else "is cut short of"
        raise InputError(f"{path} {mismatch} its {' × '.join(map(str, shape))} values; fetch it again")
    return np.frombuffer(content, dtype).reshape(shape)


class IdxImages(LabelledImages):
    """Images and their labels in a pair of IDX files, gzipped or not.

    Args:
        images: The file of images: bytes of shape count × height × width, with a last dimension of 3 for RGB.
        labels: The file that has the class number of each image, counted from 0.
        processes: The data processes that each sample passes through, in order.
        classes: A name for each class number. By default the names are the numbers, up to the largest.
    """

    def __init__(
        self,
        images: Path,
        labels: Path,
        processes: Sequence[Process] = (),
        classes: Sequence[str] | None = None,
    ) -> None:
        """Read both files into memory. Raise an InputError unless each image has one valid label."""
        pixels, numbers = read_idx(images), read_idx(labels)
        if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[3:] not in ((), (1,), (3,)):
            hint = "; are `images` and `labels` swapped?" if numbers.ndim > 2 else ""
            raise InputError(f"{images} holds {pixels.dtype.name} of shape {pixels.shape}, not images{hint}")
        if numbers.shape != pixels.shape[:1] or numbers.dtype.kind == "f":
            raise InputError(f"{labels} must hold a whole number for each of the {len(pixels)} images")
        class_limit = len(classes) if classes else MAX_CLASSES
        if numbers.min() < 0 or int(numbers.max()) >= class_limit:
            fix = "; give `classes` a name for each" if classes else ""
            raise InputError(
                f"{labels} holds labels from {numbers.min()} to {numbers.max()}, "
                f"outside 0 to {class_limit - 1}{fix}"
            )
        names = classes or [str(number) for number in range(int(numbers.max()) + 1)]
        super().__init__(numbers.astype(np.int64), names, processes)
        self.pixels = pixels
        self.file_labels = self.labels  # These stay as they are if the classes are renumbered.

    def data_fingerprint(self) -> dict[str, Any]:
        """Return the values to hash to detect a change of the data: the pixels and the file's labels."""
        return {"images": self.pixels, "labels": self.file_labels}

    def load(self, index: int) -> Sample:
        """Return an image as BGR with its label, before any data process."""
        conversion = cv2.COLOR_RGB2BGR if self.pixels.shape[3:] == (3,) else cv2.COLOR_GRAY2BGR
        return self.make_sample(index, cv2.cvtColor(self.pixels[index], conversion), f"image_{index}")
