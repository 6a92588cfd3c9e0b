"""What a format is given to write."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.files.pages import Page
from experiment.tasks.detection.detector import Region


@dataclass(frozen=True)
class PageResult:
    page: Page
    image: np.ndarray  # 8-bit BGR, on which the regions lie
    regions: list[Region]
    stem: str  # for this page's files; no other page of the run has it
    document: str  # likewise, for the files that hold all the pages of its document

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[0]


class Writer:
    """One format, in a folder of its own. Pages come in order, less any that could not be read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.open_files = ExitStack()  # the caller closes them
        self.kept: list[str] = []  # the pages that were not written, since that might undo a person's work

    def write(self, result: PageResult) -> None:
        raise NotImplementedError
