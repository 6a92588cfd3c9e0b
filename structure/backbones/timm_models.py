"""The image models of the library timm as backbones."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from concern.errors import InputError
from concern.extras import require

log = logging.getLogger("labrig")

STRIDES = (4, 8, 16, 32)


class TimmBackbone(nn.Module):
    """A model of timm's that has features at strides 4, 8, 16 and 32, such as ConvNeXt, EfficientNet or Swin.

    Args:
        model_name: The model's name in timm, such as `convnext_tiny.in12k_ft_in1k`.
        pretrained: Start from that name's weights on the Hugging Face hub, or from this file.
        norm: Apply a LayerNorm over the channels of each feature map. The stages of a ConvNeXt or a Swin end
            in no norm of their own.
        options: Further arguments of `timm.create_model`, such as `drop_path_rate`.
    """

    def __init__(
        self, model_name: str, pretrained: bool | Path = True, norm: bool = False, **options: Any
    ) -> None:
        """Build the model without its classifier. Its weights are random until `load_pretrained` runs."""
        super().__init__()
        self.model_name = model_name.removeprefix("timm/")  # The hub shows timm's models with this prefix.
        self.pretrained = pretrained
        self.options = options
        self.model = self.create_model()
        strides = self.model.feature_info.reduction()
        if not set(STRIDES) <= set(strides):
            raise InputError(
                f"{model_name} has features at strides {strides}, but a backbone needs {list(STRIDES)}; "
                "choose a model with stages, such as a ConvNeXt, a ResNet or a Swin"
            )
        deepest_at_stride = {stride: index for index, stride in enumerate(strides)}
        self.indices = [deepest_at_stride[stride] for stride in STRIDES]
        self.channels = tuple(self.model.feature_info.channels()[index] for index in self.indices)
        self.returns_channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        self.norms = nn.ModuleList(nn.LayerNorm(width) if norm else nn.Identity() for width in self.channels)

    def create_model(self, **loading: Any) -> Any:
        """Return timm's feature extractor. `loading` has the arguments that say which weights it gets."""
        timm = require("timm")
        try:
            return timm.create_model(self.model_name, features_only=True, **self.options | loading)
        except (RuntimeError, OSError, TypeError) as error:
            raise InputError(
                f"timm cannot make {self.model_name} ({error}); check `model_name` and the other arguments, "
                "and without a network set `pretrained` to a file of weights, or to false"
            ) from None

    def load_pretrained(self) -> None:
        """Load the weights that `pretrained` asks for. labrig calls this unless a checkpoint is loaded."""
        if not self.pretrained:
            return
        overlay = {"file": str(self.pretrained)} if isinstance(self.pretrained, Path) else {}
        # timm adapts published weights to a model only as it creates one.
        trained = self.create_model(pretrained=True, pretrained_cfg_overlay=overlay)
        self.model.load_state_dict(trained.state_dict())
        log.info(f"{type(self).__name__} starts from {overlay.get('file', self.model_name)}")

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 4, 8, 16 and 32, each of shape (N, C, H, W)."""
        features = self.model(images)
        maps = []
        for index, norm in zip(self.indices, self.norms, strict=True):
            pixels = features[index] if self.returns_channels_last else features[index].permute(0, 2, 3, 1)
            maps.append(norm(pixels).permute(0, 3, 1, 2))
        return maps
