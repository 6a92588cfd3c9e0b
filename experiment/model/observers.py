"""Keeping the data that a model is scored on out of the ranges of its fake quantizers.

Unlike batch norm, the observers of quantization-aware training go on learning in eval mode.
"""

from typing import Any

from torch import nn
from torch.ao.quantization import FakeQuantizeBase


def stop_observers(model: nn.Module) -> list[FakeQuantizeBase]:
    """Disable each enabled observer that has learnt a range, and return the fake quantizers that own them."""
    stopped = [
        module
        for module in model.modules()
        if isinstance(module, FakeQuantizeBase) and module.observer_enabled.any() and has_range(module)
    ]
    for module in stopped:
        module.disable_observer()
    return stopped


def has_range(quantizer: Any) -> bool:
    """Return whether a fake quantizer has seen any values, without which it has no scale to round by."""
    lowest = getattr(getattr(quantizer, "activation_post_process", None), "min_val", None)
    return lowest is not None and bool(lowest.isfinite().any())
