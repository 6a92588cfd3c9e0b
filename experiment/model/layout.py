"""The memory format of weights and of their optimizer state."""

import torch
from torch import Tensor, nn


def to_channels_last(model: nn.Module) -> None:
    """Store the weights of the model's 2-D convolutions in the channels-last layout.

    That is enough, since a convolution converts its input to its weight's layout and later layers keep it.
    """
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            for weight in module.parameters():
                if not nn.parameter.is_lazy(weight) and weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)


def laid_out_like(parameter: Tensor, state: Tensor) -> Tensor:
    """Return an optimizer state tensor with its parameter's strides, if the two have the same shape.

    Fused optimizers need matching strides, and `channels_last` may have changed since the state was saved.
    """
    is_elementwise = state.layout == parameter.layout == torch.strided and state.shape == parameter.shape
    if not is_elementwise or state.stride() == parameter.stride():
        return state
    return torch.empty_like(parameter, dtype=state.dtype, device=state.device).copy_(state)
