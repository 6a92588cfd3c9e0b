"""An exponential moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """Covers parameters and floating-point buffers. With no `decay` it does nothing."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self.model = model
        self.decay = decay
        self.values: list[Tensor] = []

    def model_tensors(self) -> list[Tensor]:
        # Collected each time, since a module may replace a buffer rather than write into it.
        tensors = [*self.model.parameters(), *self.model.buffers()]
        return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]

    def restart(self) -> None:
        """Take the model's present weights as the average."""
        if self.decay:
            self.values = [tensor.clone() for tensor in self.model_tensors()]

    def update(self) -> None:
        if not self.decay:
            return
        if self.values:
            get_ema_multi_avg_fn(self.decay)(self.values, self.model_tensors(), None)
        else:
            self.restart()  # from the first step's weights, so the random start leaves no trace

    def copy_to_model(self) -> None:
        if self.values:
            copy_all(self.model_tensors(), self.values)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the averaged weights."""
        if not self.values:
            yield
            return
        trained = [tensor.clone() for tensor in self.model_tensors()]
        self.copy_to_model()
        try:
            yield
        finally:
            copy_all(self.model_tensors(), trained)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
