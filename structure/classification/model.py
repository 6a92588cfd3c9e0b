"""An image classifier, which is a backbone with a linear head."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from concern.config.bounds import Fraction
from concern.config.markers import Role
from concern.errors import InputError


class ClassifierModel(nn.Module):
    """An image classifier: a linear layer on the mean of a backbone's last feature map. It predicts logits.

    Args:
        backbone: Returns a list of feature maps. It may list their channel counts as `channels`.
        classes: The number of classes.
        dropout: The rate of dropout before the linear layer.
        label_smoothing: The argument of that name for torch's cross-entropy.
    """

    labrig_task = "classification"
    names_checksum: Tensor

    def __init__(
        self,
        backbone: Annotated[nn.Module, Role("backbone")],
        classes: Annotated[int, Field(ge=2)],
        dropout: Fraction = 0,
        label_smoothing: Fraction = 0,
    ) -> None:
        """Put a linear layer with `classes` outputs on a backbone. It is lazy if the channels are unknown."""
        super().__init__()
        channels: Any = getattr(backbone, "channels", None)
        self.backbone = backbone
        self.dropout = nn.Dropout(dropout)
        has_channel_counts = isinstance(channels, Sequence) and len(channels) > 0
        self.head = nn.Linear(channels[-1], classes) if has_channel_counts else nn.LazyLinear(classes)
        self.label_smoothing = label_smoothing
        # This is a checksum of the class names that the model last trained on, or 0 before any training. With
        # other names, the same class indices would silently mean other classes.
        self.register_buffer("names_checksum", torch.tensor(0))
        self.last_checked: tuple[Any, bool] | None = None  # This is the last (class names, self.training).

    def forward(self, batch: dict[str, Any], training: bool = True) -> Any:
        """Return the logits of a batch of images, or in training `(loss, logits, metrics)`."""
        if "classes" in batch and self.last_checked != (batch["classes"], self.training):
            self.check_class_names(batch["classes"])
        logits = self.head(self.dropout(self.backbone(batch["image"])[-1].mean((2, 3))))
        if not training:
            return logits
        loss = cross_entropy(logits, batch["label"], label_smoothing=self.label_smoothing)
        return loss, logits, {"accuracy": logits.argmax(1) == batch["label"]}

    def records(self, batch: dict[str, Any], output: Tensor) -> Iterator[dict[str, Any]]:
        """Yield what `labrig predict` writes for each sample: its `class`, `probability` and logits."""
        for logits in output.float().cpu():
            best = int(logits.argmax())
            name = batch["classes"][best] if "classes" in batch else str(best)
            yield {"class": name, "probability": logits.softmax(0)[best], "output": logits}

    def check_class_names(self, names: Sequence[str]) -> None:
        """Raise InputError unless a dataset's class names fit the model.

        There must be one name for each output. In training mode the names are recorded as a checksum, and in
        eval mode they must be the names that were recorded.
        """
        name_list = ", ".join(names[:12])
        if len(names) > 12:
            name_list += ", …"
        if len(names) != self.head.out_features:
            raise InputError(
                f"the model has {self.head.out_features} classes and the dataset {len(names)} ({name_list}); "
                "set the model's `classes`, or list them all in the `classes` of a dataset that lacks some"
            )
        checksum = 1 + zlib.crc32("\0".join(names).encode(errors="replace"))
        if self.training:
            self.names_checksum.fill_(checksum)
        elif int(self.names_checksum) not in (0, checksum):
            raise InputError(
                f"this dataset's classes ({name_list}) are not those that the model trained on; "
                "name its folders as in training, or give both datasets the same `classes`"
            )
        self.last_checked = (names, self.training)
