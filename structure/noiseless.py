"""Making a sample's loss independent of chance and of the other samples' activations, for a dry run."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from structure.label_trace import CROSS_ENTROPIES, require_valid_targets

REAL_DRAWS = {torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.normal, Tensor.normal_}
INTEGER_DRAWS = {torch.randint, torch.randint_like}
LAYERS = {functional.linear, functional.conv1d, functional.conv2d, functional.conv3d}
AXES_POSITIONS = {torch.flip: 1, Tensor.flip: 1, torch.roll: 2, Tensor.roll: 2}  # This is where `dims` is.
DETUNING = 1.02  # Each layer's output is multiplied by this, so that no model fits its data exactly.
MAX_DRAWS = 100_000  # A loop that draws until two numbers differ would otherwise never end.


class Noiseless(TorchFunctionMode):
    """A context in which only the loss itself can make a batch's loss differ from that of its parts.

    Random draws give a constant, as the noise of a VAE or a diffusion model does, batch norms take no
    statistics, and mixup pairs each sample with itself. A layer whose weights start at zero gets other
    weights, since all samples would otherwise have the same loss, and any weighting would seem right. Each
    layer is also detuned a little, since the loss of a model that fits its data exactly would be nothing but
    rounding.

    Attributes:
        epsilon: The machine epsilon of the least precise floats that were computed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.epsilon = 0.0
        self.draw_count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, or its substitute."""
        kwargs = kwargs or {}
        if (func is functional.batch_norm and kwargs.get("training")) or reorders_samples(func, args, kwargs):
            return args[0].clone()
        if func in LAYERS and len(args) > 1 and type(args[1]) is torch.nn.Parameter and not args[1].any():
            args = (args[0], substitute_weights(args[1]), *args[2:])
        elif func in CROSS_ENTROPIES:
            arguments = inspect.signature(func).bind(*args, **kwargs)
            arguments.apply_defaults()
            require_valid_targets(arguments.arguments)
        result = func(*args, **kwargs)
        if func in REAL_DRAWS or func in INTEGER_DRAWS:
            self.draw_count += 1
            if self.draw_count > MAX_DRAWS:
                raise RuntimeError("the model keeps drawing random numbers")
            result.fill_(0.5 if func in REAL_DRAWS else lowest_draw(args, kwargs))
        elif func in LAYERS:
            result = result * DETUNING
        elif func is torch.randperm:
            result = result.sort().values
        if isinstance(result, Tensor) and result.is_floating_point():
            self.epsilon = max(
                self.epsilon, min(torch.finfo(result.dtype).eps, torch.finfo(torch.bfloat16).eps)
            )
        return result


def reorders_samples(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call flips or rolls a tensor's first axis, as mixup does to pair the samples."""
    if func not in AXES_POSITIONS or not args:
        return False
    axes = args[AXES_POSITIONS[func] :] or (kwargs.get("dims"),)
    return axes in ((0,), ((0,),), ([0],))


def lowest_draw(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Return the argument `low` of a call of `randint` or `randint_like`, which is 0 if it was left out."""
    bounds = [argument for argument in args if isinstance(argument, int)]
    return kwargs.get("low", bounds[0] if len(bounds) + ("high" in kwargs) == 2 else 0)


def substitute_weights(weights: Tensor) -> Tensor:
    """Return fixed weights of the same shape, as large as those of a newly initialised layer."""
    values = torch.randn(weights.shape, generator=torch.Generator().manual_seed(0))
    return (values / max(weights.shape[1:].numel(), 1) ** 0.5).to(weights)
