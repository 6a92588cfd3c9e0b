"""The modes of an optimizer that trains at other weights than it is scored at, as schedule-free ones do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from experiment.optim.groups import parameters_of
from experiment.optim.master_weights import MasterWeights


def has_modes(optimizer: Any) -> bool:
    """Return whether the optimizer has the methods `train` and `eval`."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class OptimizerMode:
    """The mode of an optimizer whose methods `train()` and `eval()` move the weights of the model."""

    def __init__(self, optimizer: Any, master_weights: MasterWeights) -> None:
        """Put the optimizer in training mode. Its two methods are wrapped, since a hook may call them too."""
        self.optimizer = optimizer
        self.master_weights = master_weights
        self.is_training = False
        optimizer.train = partial(self.switch, optimizer.train, True)
        optimizer.eval = partial(self.switch, optimizer.eval, False)
        optimizer.train()

    def switch(self, method: Callable[..., Any], is_training: bool, *args: Any, **kwargs: Any) -> Any:
        """Call the optimizer's own `train` or `eval`, and remember which mode it is in."""
        with self.master_weights.applied_to(self.optimizer):
            result = method(*args, **kwargs)
        self.is_training = is_training
        return result

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """In the block, the optimizer is in eval mode. Afterwards the weights are as before, bit for bit.

        Switching there and back rounds the weights, so that validating or saving would change the run.
        """
        if not self.is_training:
            yield
            return
        parameters, masters = parameters_of(self.optimizer), self.master_weights.masters
        tensors = [parameter.detach() for parameter in parameters]
        tensors += [masters[parameter] for parameter in parameters if parameter in masters]
        copies = [tensor.clone() for tensor in tensors]
        self.optimizer.eval()
        try:
            yield
        finally:
            self.optimizer.train()
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)
