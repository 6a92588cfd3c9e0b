"""An exponential moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Average:
    """Covers parameters and floating-point buffers. With no `decay` it does nothing."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self.model = model
        self.decay = decay
        self.values: list[Tensor] = []

    def live(self) -> list[Tensor]:
        # Asked each time, since a module may replace a buffer rather than write into it.
        return [
            one.detach()
            for one in (*self.model.parameters(), *self.model.buffers())
            if one.is_floating_point()
        ]

    def restart(self) -> None:
        """Take the model's present weights as the average."""
        self.values = [one.clone() for one in self.live()] if self.decay else []

    def update(self) -> None:
        if self.decay and self.values:
            torch._foreach_lerp_(self.values, self.live(), 1 - self.decay)
        elif self.decay:
            self.restart()  # from the first step's weights, so the random start leaves no trace

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the averaged weights."""
        if not self.values:
            yield
            return
        trained = [one.clone() for one in self.live()]
        torch._foreach_copy_(self.live(), self.values)
        try:
            yield
        finally:
            torch._foreach_copy_(self.live(), trained)
