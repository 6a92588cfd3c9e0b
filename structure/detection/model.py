"""A backbone, a decoder and a loss as one model."""

from typing import Annotated, Any

import torch
from torch import nn
from torch.nn.functional import pad

from concern.config.slots import Role
from concern.errors import InputError
from structure.detection.db_weights import from_db
from structure.detection.losses import L1BalanceCELoss

STRIDE = 32


def padded(images: torch.Tensor) -> torch.Tensor:
    """With zeros at the right and bottom, up to a multiple of the backbone's stride."""
    margins = (0, -images.shape[-1] % STRIDE, 0, -images.shape[-2] % STRIDE)
    return pad(images, margins) if any(margins) else images


class SegDetectorModel(nn.Module):
    """A text detector. Its prediction is a probability map of shape (N, 1, height, width).

    Args:
        backbone: Gives features at strides 4, 8, 16 and 32.
        decoder: Turns them into maps.
        loss: Compares the maps with the batch's targets; by default L1BalanceCELoss.
    """

    labrig_task = "detection"

    def __init__(
        self,
        backbone: Annotated[nn.Module, Role("backbone")],
        decoder: Annotated[nn.Module, Role("decoder")],
        loss: Annotated[nn.Module, Role("loss")] | None = None,
    ) -> None:
        super().__init__()
        given, taken = getattr(backbone, "channels", None), getattr(decoder, "in_channels", None)
        if isinstance(given, tuple) and isinstance(taken, tuple) and given != taken:
            raise InputError(
                f"the decoder takes features of {list(taken)} channels; "
                f"set its `in_channels` to the backbone's {list(given)}"
            )
        self.backbone = backbone
        self.decoder = decoder
        self.loss = L1BalanceCELoss() if loss is None else loss

    def translate_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        return from_db(weights, self.state_dict())

    def forward(self, batch: dict[str, Any], training: bool = True) -> Any:
        images = batch["image"]
        height, width = images.shape[-2:]
        if "unpadded" in batch and not training:  # padding would change the maps, and so the scores
            maps = images.new_zeros(len(images), 1, height, width)
            for index, (rows, columns) in enumerate(batch["unpadded"]):
                alone = {"image": images[index : index + 1, :, :rows, :columns]}
                maps[index, :, :rows, :columns] = self(alone, training=False)[0]
            return maps
        maps = self.decoder(self.backbone(padded(images)), training=training)
        if not training:
            return maps[..., :height, :width]
        maps = {name: one[..., :height, :width] for name, one in maps.items()}
        with torch.autocast(images.device.type, enabled=False):
            return self.loss(maps, batch), maps
