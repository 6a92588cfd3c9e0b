"""What the classification datasets share: the form of their samples and batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from concern.errors import InputError
from concern.imaging.uint8 import collate_uint8
from concern.roles import Process, Sample
from data.dataset import ProcessedDataset
from data.sample_values import Key, ListsValues


def collate(samples: list[Sample]) -> dict[str, Any]:
    """Return a batch with `image` and `label` stacked, `classes` given once, and other keys as lists."""
    batch = collate_uint8(samples, ["image"])
    images = batch["image"]
    if isinstance(images, list):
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


class LabelledImages(ProcessedDataset, ListsValues):
    """The base of datasets whose images each have one class. `labels` holds their indices in `classes`."""

    collate = staticmethod(collate)

    def __init__(self, labels: np.ndarray, classes: Sequence[str], processes: Sequence[Process]) -> None:
        super().__init__(processes)
        self.labels = labels
        self.classes = tuple(classes)

    def __len__(self) -> int:
        return len(self.labels)

    def make_sample(self, index: int, image: np.ndarray, name: str) -> Sample:
        """Return the sample at `index`, given its BGR image and the name to show for it."""
        return {"image": image, "label": int(self.labels[index]), "classes": self.classes, "filename": name}

    def known_values(self, key: Key) -> list[Any] | None:
        """Return the class number of every sample for the key `label`, and None for any other key."""
        return self.labels.tolist() if key == "label" else None

    @property
    def balanced(self) -> np.ndarray:
        """A weight for each sample with which a loader's `weights` draws every class equally often."""
        return 1 / np.bincount(self.labels)[self.labels]
