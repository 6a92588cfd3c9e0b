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
from concern.roles import Process, Sample
from data.dataset import ProcessedDataset
from data.packed import PackedStrings

log = logging.getLogger("labrig")

Height = Annotated[int, Field(ge=16, le=256, multiple_of=8)]
NO_TEXT = ("", "###")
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

    def joined(self, parts: Sequence[Any]) -> "CollateLines":
        """For a `JoinedDataset` whose datasets have these collate functions."""
        if not all(isinstance(one, CollateLines) for one in parts):
            raise InputError("lines can be joined only to lines; put a detection dataset in CroppedLines")
        if len(heights := {one.height for one in parts}) > 1:
            raise InputError(f"the joined datasets have the heights {sorted(heights)}; give all the same")
        characters = sum((Counter(one.characters) for one in parts), Counter[str]())
        return CollateLines(self.height, dict(characters))


class LineDataset(ProcessedDataset):
    """A sample has an 8-bit BGR `image`, its `text` and a `filename`. `lengths` are the prepared widths."""

    def __init__(
        self, texts: list[str], names: list[str], widths: list[int], height: int, processes: Sequence[Process]
    ) -> None:
        super().__init__(processes)
        self.texts, self.names, self.lengths = PackedStrings(texts), PackedStrings(names), np.array(widths)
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
