"""A backbone with a linear head."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from concern.config.bounds import Fraction
from concern.config.slots import Role
from concern.errors import InputError


class ClassifierModel(nn.Module):
    """Averages a backbone's last features over the image. Its prediction is a logit for each class.

    Args:
        backbone: Gives a list of feature maps, and has their `channels`.
        classes: Their number.
        dropout: Before the head.
        label_smoothing: As in torch's cross-entropy.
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
        super().__init__()
        channels: Any = getattr(backbone, "channels", None)
        self.backbone = backbone
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(channels[-1], classes) if channels else nn.LazyLinear(classes)
        self.label_smoothing = label_smoothing
        # Of the names it last trained on: with others, the same numbers would silently mean other classes.
        self.register_buffer("names_checksum", torch.tensor(0))
        self.checked: tuple[Any, bool] | None = None

    def forward(self, batch: dict[str, Any], training: bool = True) -> Any:
        if "classes" in batch and self.checked != (batch["classes"], self.training):
            self.check_names(batch["classes"])
        logits = self.head(self.dropout(self.backbone(batch["image"])[-1].mean((2, 3))))
        if not training:
            return logits
        loss = cross_entropy(logits, batch["label"], label_smoothing=self.label_smoothing)
        return loss, logits, {"accuracy": logits.argmax(1) == batch["label"]}

    def records(self, batch: dict[str, Any], output: Tensor) -> Iterator[dict[str, Any]]:
        """For `labrig predict`: each sample's logits, with its likeliest class."""
        for logits in output.float().cpu():
            best = int(logits.argmax())
            name = batch["classes"][best] if "classes" in batch else str(best)
            yield {"class": name, "probability": logits.softmax(0)[best], "output": logits}

    def check_names(self, names: Sequence[str]) -> None:
        listed = ", ".join(names[:12])
        if len(names) > 12:
            listed += ", …"
        if len(names) != self.head.out_features:
            raise InputError(
                f"the model has {self.head.out_features} classes and the dataset {len(names)} ({listed}); "
                "set the model's `classes`, or list them all in the `classes` of a dataset that lacks some"
            )
        checksum = 1 + zlib.crc32("\0".join(names).encode(errors="replace"))
        if self.training:
            self.names_checksum.fill_(checksum)
        elif int(self.names_checksum) not in (0, checksum):
            raise InputError(
                f"this dataset's classes ({listed}) are not those that the model trained on; "
                "name its folders as in training, or give both datasets the same `classes`"
            )
        self.checked = (names, self.training)
