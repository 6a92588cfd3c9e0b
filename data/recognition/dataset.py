"""What all datasets of lines share."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from concern.errors import InputError
from concern.imaging.lines import FRAME_WIDTH, frames_needed, prepare_line
from concern.roles import Dataset, Process, Sample
from data.combined import JoinedDataset
from data.dataset import ProcessedDataset

log = logging.getLogger("labrig")

Height = Annotated[int, Field(ge=16, le=256, multiple_of=8)]
WIDTH_STEP = 16  # of a batch; torch prepares its kernels anew for each shape


@dataclass
class CollateLines:
    """Pads the lines to one width. A batch also counts the whole dataset's characters, for the alphabet."""

    height: int
    characters: Mapping[str, int]

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        if not all(
            isinstance(one["image"], np.ndarray) and one["image"].dtype == np.uint8 for one in samples
        ):
            raise InputError("a line's processes must leave 8-bit pixels; remove NormalizeImage")
        lines = [prepare_line(sample["image"], self.height) for sample in samples]
        widths = [line.shape[1] for line in lines]
        images = np.zeros((len(lines), 1, self.height, max(widths) + -max(widths) % WIDTH_STEP), np.float32)
        for image, line in zip(images, lines, strict=True):
            image[0, :, : line.shape[1]] = line
        return {
            "image": torch.from_numpy(images),
            "width": torch.tensor(widths),
            "text": [sample["text"] for sample in samples],
            "filename": [sample["filename"] for sample in samples],
            "characters": self.characters,
        }


class LineDataset(ProcessedDataset):
    """A sample has an 8-bit BGR `image`, its `text` and a `filename`. `lengths` are the prepared widths."""

    def __init__(
        self, texts: list[str], names: list[str], widths: list[int], height: int, processes: Sequence[Process]
    ) -> None:
        super().__init__(processes)
        self.texts, self.names, self.lengths = texts, names, np.array(widths)
        self.collate = CollateLines(height, dict(Counter(one for text in texts for one in text)))
        too_long = [
            f"{name}: {text!r}"
            for text, name, width in zip(texts, names, widths, strict=True)
            if frames_needed(text) > width // FRAME_WIDTH
        ]
        if too_long:
            heading = (
                f"{len(too_long)} of {len(texts)} labels are too long for their image, so they cannot be "
                "learnt or read; mend them, or raise `height` if the print is very narrow:"
            )
            log.warning("\n  ".join([heading, *too_long[:5]]))

    def __len__(self) -> int:
        return len(self.texts)

    def sample(self, index: int, image: np.ndarray) -> Sample:
        return {"image": image, "text": self.texts[index], "filename": self.names[index]}


class JoinedLines(JoinedDataset):
    """Several datasets of lines, with the characters of all.

    Args:
        datasets: They must have one `height`.
    """

    def __init__(self, datasets: Annotated[Sequence[Dataset], Field(min_length=1)]) -> None:
        super().__init__(datasets)
        collators: list[Any] = [getattr(one, "collate", None) for one in datasets]
        if not all(isinstance(one, CollateLines) for one in collators):
            raise InputError("JoinedLines takes datasets of lines; put a detection dataset in CroppedLines")
        if len(heights := {one.height for one in collators}) > 1:
            raise InputError(f"the joined datasets have the heights {sorted(heights)}; give all the same")
        characters = sum((Counter(one.characters) for one in collators), Counter[str]())
        self.collate = CollateLines(heights.pop(), dict(characters))
        if all(hasattr(one, "lengths") for one in self.datasets):
            self.lengths = np.concatenate([one.lengths for one in self.datasets])
