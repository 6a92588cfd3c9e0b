"""How an exported file says that it holds a model of no particular task."""

import mmap
from contextlib import suppress
from pathlib import Path

FORMAT = 1
KEY = "labrig_model"  # in the metadata, for a JSON object
SEARCHED_BYTES = 16 << 20


def is_general(exported: Path) -> bool:
    """Told without loading it: safetensors has its metadata first, and ONNX and .pt2 after the weights."""
    with (
        suppress(OSError, ValueError),  # whoever opens the file says what is wrong with it
        exported.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        start = 0 if exported.suffix == ".safetensors" else max(len(content) - SEARCHED_BYTES, 0)
        return content.find(KEY.encode(), start, start + SEARCHED_BYTES) >= 0
    return False
