"""Telling what an exported file is, without loading it."""

import mmap
from contextlib import suppress
from pathlib import Path

from concern.errors import InputError
from concern.files import shown

FORMAT = 1
KEY = "labrig_model"  # in the metadata, for a JSON object
SEARCHED_BYTES = 16 << 20


def refuse_program(path: Path) -> None:
    if path.suffix == ".pt2":
        raise InputError(
            f"opening {shown(path)} could run any code, so labrig does not; "
            "use the checkpoint or an ONNX file here, or `torch.export.load` in your own program"
        )


def is_general(exported: Path) -> bool:
    """Whether it was written as for any model."""
    return has_mark(exported, KEY)


def has_mark(exported: Path, mark: str) -> bool:
    """Whether its metadata holds this text. Safetensors has its metadata first, and ONNX last."""
    with (
        suppress(OSError, ValueError),  # whoever opens the file says what is wrong with it
        exported.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        start = 0 if exported.suffix == ".safetensors" else max(len(content) - SEARCHED_BYTES, 0)
        return content.find(mark.encode(), start, start + SEARCHED_BYTES) >= 0
    return False
