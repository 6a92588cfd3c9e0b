"""An exponential moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from concern.shards import is_sharded, local_shard, place_like


class WeightAverage:
    """An exponential moving average of a model's parameters and of its norm layers' statistics.

    With no `decay` it does nothing. Other buffers keep their latest values, since averaging would make a
    mask, a counter or a unit vector invalid.
    """

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        """Prepare an exponential moving average of the model's weights. A `decay` of None disables it."""
        self.model = model
        self.decay = decay
        self.values: dict[str, Tensor] = {}

    def model_tensors(self) -> dict[str, Tensor]:
        """Return the model's tensors that are averaged, by name.

        They are collected at each call, since a module may replace a tensor rather than write into it.
        """
        tensors: dict[str, Tensor] = dict(self.model.named_parameters())
        for name, module in self.model.named_modules():
            if getattr(module, "track_running_stats", False):
                tensors.update(module.named_buffers(name, recurse=False))
        return {name: tensor.detach() for name, tensor in tensors.items() if can_average(tensor)}

    def pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return `(moving average, model's tensor)` for each averaged tensor, by name.

        The average of a tensor that is new or has changed its shape starts from the tensor's value.
        """
        pairs = {}
        for name, tensor in self.model_tensors().items():
            if name not in self.values or self.values[name].shape != tensor.shape:
                # In half precision, a step of (1 − decay) × difference would be rounded away.
                self.values[name] = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            pairs[name] = self.values[name], tensor
        return pairs

    def local_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Return the `(moving average, model's tensor)` pairs, as local shards if they are sharded."""
        return [(local_shard(average), local_shard(tensor)) for average, tensor in self.pairs().values()]

    def restart(self) -> None:
        """Reset the moving average to the model's current weights."""
        self.values = {}
        if self.decay:
            self.pairs()

    def update(self) -> None:
        """Move the average towards the model's current weights. This is called after each step."""
        if not self.decay:
            return
        if not self.values:
            self.restart()  # Starting after the first step, the average has no trace of the random weights.
            return
        pairs = self.local_pairs()
        averages = [average for average, _ in pairs]
        tensors = [tensor.to(average.dtype) for average, tensor in pairs]
        get_ema_multi_avg_fn(self.decay)(averages, tensors, None)

    def copy_to_model(self) -> None:
        """Overwrite the model's weights with their averages, if there are any yet."""
        if not self.values:
            return
        for average, tensor in self.local_pairs():
            tensor.copy_(average.where(average.isfinite(), tensor))  # A weight of -inf averages to NaN.

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model holds the averaged weights. Afterwards it has the trained ones back."""
        tensors = self.model_tensors() if self.values else {}
        trained_weights = {name: tensor.clone() for name, tensor in tensors.items()}
        self.copy_to_model()
        try:
            yield
        finally:
            for name, tensor in self.model_tensors().items():
                if name in trained_weights:
                    tensor.copy_(trained_weights[name])

    def state_dict(self) -> dict[str, Tensor]:
        """Return only the moving averages that would lose precision in the model's dtype, such as bfloat16.

        The checkpoint's `model` entry already holds all the averages, rounded to the model's dtype.
        """
        pairs = self.pairs() if self.values else {}
        return {
            name: average
            for name, (average, tensor) in pairs.items()
            if average.dtype != tensor.dtype
            and (is_sharded(average) or not torch.equal(average, average.to(tensor.dtype)))
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the moving averages. The checkpoint's averaged weights must already be in the model.

        The averages are copied from the model. `state` then replaces those that the model's dtype has rounded
        with their full-precision values.
        """
        self.restart()
        for name in state.keys() & self.values.keys():
            self.values[name].copy_(place_like(self.values[name], state[name]))


def can_average(tensor: Tensor) -> bool:
    """Return whether the tensor is dense, and holds floating-point or complex numbers."""
    return tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex())
