"""What the classification datasets share: the form of their samples and batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from concern.errors import InputError
from concern.imaging.uint8 import collate_uint8
from concern.roles import Process, Sample
from data.classes import RenumbersClasses
from data.dataset import ProcessedDataset
from data.sample_values import Key, ListsValues


def collate(samples: list[Sample]) -> dict[str, Any]:
    """Collate classification samples into a batch.

    `image` is stacked, and has shape (N, 3, H, W) by the time the model gets it. `label` has shape (N,).
    `classes`, the class names, must be the same in all samples and is included once. Any other key becomes a
    list.
    """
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


class LabelledImages(ProcessedDataset, ListsValues, RenumbersClasses):
    """The base of image classification datasets. `labels` has each image's index into the names `classes`."""

    collate = staticmethod(collate)

    def __init__(self, labels: np.ndarray, classes: Sequence[str], processes: Sequence[Process]) -> None:
        """Store the labels, which are indices into the names `classes`, and each sample's transforms."""
        super().__init__(processes)
        self.labels = labels
        self.classes = tuple(classes)

    def __len__(self) -> int:
        return len(self.labels)

    def make_sample(self, index: int, image: np.ndarray, name: str) -> Sample:
        """Build the sample dict for `index` from its BGR image. `name` becomes the sample's `filename`."""
        return {"image": image, "label": int(self.labels[index]), "classes": self.classes, "filename": name}

    def known_values(self, key: Key) -> list[Any] | None:
        """Return all samples' labels without loading any image, or None if `key` is not "label"."""
        return self.labels.tolist() if key == "label" else None

    def class_names(self) -> list[bytes]:
        """Return each sample's class name, for a dataset fingerprint that is independent of label numbers."""
        names = [name.encode(errors="surrogatepass") for name in self.classes]
        return [names[label] for label in self.labels.tolist()]

    def renumber_classes(self, classes: Sequence[str]) -> None:
        """Renumber the labels, so that each is its class's index in `classes`, a superset of the names."""
        numbers = {name: number for number, name in enumerate(classes)}
        self.labels = np.array([numbers[name] for name in self.classes], np.int64)[self.labels]
        self.classes = tuple(classes)

    @property
    def balanced(self) -> np.ndarray:
        """Inverse class frequencies, one per sample. `weights: balanced` draws all classes equally often."""
        return 1 / np.bincount(self.labels)[self.labels]
