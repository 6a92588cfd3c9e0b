"""What the classification datasets share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from concern.errors import InputError
from concern.imaging.uint8 import collate_uint8
from concern.roles import Process, Sample
from data.dataset import ProcessedDataset


def collate(samples: list[Sample]) -> dict[str, Any]:
    """Stack `image` and `label`, give the names in `classes` once, and keep a list for every other key."""
    batch = collate_uint8(samples, ["image"])
    if isinstance(images := batch["image"], list):
        if not isinstance(images[0], torch.Tensor):
            raise InputError("the images are not tensors yet; end `processes` with NormalizeImage")
        if len({image.shape for image in images}) > 1:
            raise InputError("the images of a batch differ in size; start `processes` with ResizeToFill")
        batch["image"] = torch.stack(images)
    if any(names != batch["classes"][0] for names in batch["classes"]):
        raise InputError("the joined datasets have different classes; give them all the same `classes`")
    batch.update(label=torch.tensor(batch["label"]), classes=batch["classes"][0])
    return batch


collate.accepts_uint8 = True  # type: ignore[attr-defined]


class LabelledImages(ProcessedDataset):
    collate = staticmethod(collate)

    def __init__(self, labels: np.ndarray, classes: Sequence[str], processes: Sequence[Process]) -> None:
        super().__init__(processes)
        self.labels = labels
        self.classes = tuple(classes)

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, index: int, image: np.ndarray, name: str) -> Sample:
        return {"image": image, "label": int(self.labels[index]), "classes": self.classes, "filename": name}

    @property
    def balanced(self) -> np.ndarray:
        """For a loader's `weights`: every class is drawn equally often."""
        return 1 / np.bincount(self.labels)[self.labels]
