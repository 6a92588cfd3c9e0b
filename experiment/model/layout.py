"""The order of a weight's values in memory."""

import torch
from torch import Tensor, nn


def to_channels_last(model: nn.Module) -> None:
    """A convolution converts its input to its weight's layout, and the layers after it keep that."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            for weight in module.parameters():
                if not nn.parameter.is_lazy(weight) and weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)


def laid_out_like(parameter: Tensor, state: Tensor) -> Tensor:
    """Fused optimizers need this of their state, and `channels_last` may have changed since it was saved."""
    is_for_each_value = state.layout == parameter.layout == torch.strided and state.shape == parameter.shape
    if not is_for_each_value or state.stride() == parameter.stride():
        return state
    return torch.empty_like(parameter, dtype=state.dtype, device=state.device).copy_(state)
