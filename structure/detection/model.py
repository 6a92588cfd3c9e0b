"""The text detector's model, which joins a backbone, a decoder and a loss."""

from typing import Annotated, Any

import torch
from torch import nn
from torch.nn.functional import pad

from concern.config.markers import Role
from concern.errors import InputError
from structure.detection.db_weights import translate_db_weights
from structure.detection.losses import L1BalanceCELoss

STRIDE = 32  # This is the stride of a backbone's coarsest feature map.


def pad_to_stride(images: torch.Tensor) -> torch.Tensor:
    """Return the images padded with zeros at the right and bottom, up to a multiple of STRIDE."""
    margins = (0, -images.shape[-1] % STRIDE, 0, -images.shape[-2] % STRIDE)
    return pad(images, margins) if any(margins) else images


def require_same_channels(backbone: nn.Module, decoder: nn.Module) -> None:
    """Raise InputError if the backbone's `channels` differ from the decoder's `in_channels`.

    Both attributes are optional, and are compared only if both are tuples.
    """
    backbone_channels = getattr(backbone, "channels", None)
    decoder_channels = getattr(decoder, "in_channels", None)
    if not (isinstance(backbone_channels, tuple) and isinstance(decoder_channels, tuple)):
        return
    if backbone_channels != decoder_channels:
        raise InputError(
            f"the decoder takes features of {list(decoder_channels)} channels; "
            f"set its `in_channels` to the backbone's {list(backbone_channels)}"
        )


class SegDetectorModel(nn.Module):
    """A text detector. Its prediction is a probability map of shape (N, 1, height, width).

    Args:
        backbone: Returns features at strides 4, 8, 16 and 32. It may state their channel counts as
            `channels`.
        decoder: Turns those features into maps. It may state the channel counts that it expects as
            `in_channels`.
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
        require_same_channels(backbone, decoder)
        self.backbone = backbone
        self.decoder = decoder
        self.loss = L1BalanceCELoss() if loss is None else loss

    def translate_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Rename the keys of a checkpoint from DB (the DBNet authors' project) to this model's keys.

        Any other state dict is returned unchanged.
        """
        return translate_db_weights(weights, self.state_dict())

    def forward(self, batch: dict[str, Any], training: bool = True) -> Any:
        """Return text probability maps of shape (N, 1, H, W), or in training `(loss terms, dict of maps)`.

        If the images differ in size, `batch["unpadded"]` has each one's height and width before padding.
        """
        images = batch["image"]
        height, width = images.shape[-2:]
        if "unpadded" in batch and not training:
            # The images differ in size. Each is run alone, since padding would change its map and its score.
            maps = images.new_zeros(len(images), 1, height, width)
            for index, (rows, columns) in enumerate(batch["unpadded"]):
                batch_of_one = {"image": images[index : index + 1, :, :rows, :columns]}
                maps[index, :, :rows, :columns] = self(batch_of_one, training=False)[0]
            return maps
        maps = self.decoder(self.backbone(pad_to_stride(images)), training=training)
        if not training:
            return maps[..., :height, :width]
        maps = {name: padded_map[..., :height, :width] for name, padded_map in maps.items()}
        with torch.autocast(images.device.type, enabled=False):
            return self.loss(maps, batch), maps
