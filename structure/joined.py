"""An ordinary module joined to its loss, which together make a model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from concern.errors import InputError

LOSS_PREFIX = "_loss."
NO_TARGET = -100  # cross_entropy's default `ignore_index`


class Joined(nn.Module):
    """It goes by the module's own names, so that a checkpoint loads straight into the module."""

    def __init__(self, module: nn.Module, loss: Callable[..., Any] | None) -> None:
        super().__init__()
        self.module = module
        self._loss = loss
        # The buffers of torch's losses are arguments, such as class weights. So the file decides them.
        self.arguments: list[str] = []
        if isinstance(loss, nn.Module) and is_torchs(type(loss)):
            for name, buffer in list(loss.named_buffers(recurse=False)):
                floats = buffer if buffer.is_floating_point() else buffer.float()
                loss.register_buffer(name, floats, persistent=False)
                self.arguments.append(LOSS_PREFIX + name)

    def loss_count(self, batch: Any) -> Any:
        """The number of items that the loss is a mean over, or None if those are the samples."""
        for part in (self._loss, self.module):
            if count := getattr(part, "loss_count", None):
                return count(batch)
        return self.count_targets(batch)

    def count_targets(self, batch: Any) -> Any:
        raise NotImplementedError

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in super().named_parameters(*args, **kwargs):
            yield name.removeprefix("module."), parameter

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self.module.state_dict(*args, **kwargs)
        if isinstance(self._loss, nn.Module):
            state.update(self._loss.state_dict(prefix=LOSS_PREFIX))
        return state

    def translate_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """A file with only the module's weights leaves the loss's buffers as they were built."""
        if not isinstance(self._loss, nn.Module):
            return weights
        buffers = dict(self._loss.named_buffers(LOSS_PREFIX.rstrip(".")))
        built = {key: one for key, one in self.state_dict().items() if key in buffers}
        return built | {key: one for key, one in weights.items() if key not in self.arguments}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        state = {
            key if key.startswith(LOSS_PREFIX) else f"module.{key}": one for key, one in state_dict.items()
        }
        return super().load_state_dict(state, strict, assign)


class Supervised(Joined):
    """For `(input, target)` batches."""

    _loss: Callable[..., Any]

    def forward(self, batch: Any, training: bool = True) -> Any:
        if not training and isinstance(batch, Tensor):  # data to predict from needs no targets
            return self.module(batch)
        if not (is_pair(batch) or (not training and isinstance(batch, list | tuple) and len(batch) == 1)):
            raise InputError(
                "with the builder's `loss`, each sample must be a pair: (input, target). For dict samples, "
                "set `call: keywords`; to call your own module on an input, use a result's `module`"
            )
        pred = self.module(batch[0])
        return (self._loss(pred, batch[1]), pred) if training else pred

    def count_targets(self, batch: Any) -> Any:
        return cross_entropy_count(self._loss, batch[1]) if is_pair(batch) else None


def is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2


def users_module(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, Joined) else model


def is_torchs(loss: Any) -> bool:
    return getattr(loss, "__module__", None) == nn.MSELoss.__module__


def cross_entropy_count(loss: Any, target: Any) -> Any:
    """What torch's cross-entropy divides by, or None for any other loss."""
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    if loss in (nn.functional.cross_entropy, nn.functional.nll_loss):
        return (target != NO_TARGET).sum()
    if type(loss) not in (nn.CrossEntropyLoss, nn.NLLLoss) or loss.reduction != "mean":
        return None
    counted = target[target != loss.ignore_index]
    return len(counted) if loss.weight is None else loss.weight.to(target.device)[counted.long()].sum()
