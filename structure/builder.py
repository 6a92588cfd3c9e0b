"""The usual way to make a model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from concern.config.slots import Objection, Role
from concern.errors import InputError, suggest

LOSS_PREFIX = "_loss."


@dataclass
class Builder:
    """Put a model on the device, joined to a loss if it is an ordinary module.

    Args:
        model: Has `forward(batch, training)`, unless `loss` is given.
        loss: Called as `loss(model(input), target)` on `(input, target)` batches.
    """

    model: Annotated[nn.Module, Role("model")]
    loss: Annotated[Callable[..., Any], Role("loss", home="torch.nn")] | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        model = arguments["model"].component
        if arguments.get("loss") is None and hasattr(model, "forward"):
            parameters = inspect.signature(model.forward).parameters
            if "training" not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                problem = f"{model.__name__}.forward takes no `training`, so it cannot give its own loss"
                fix = "add a `loss`, such as CrossEntropyLoss, or write `forward(self, batch, training=True)`"
                yield Objection("model", problem, fix)
        loss = arguments.get("loss")
        if loss and is_torchs(getattr(loss, "component", None)):
            reductions = ["mean", "sum", "none", *(["batchmean"] if loss.component is nn.KLDivLoss else [])]
            if (reduction := loss.arguments.get("reduction", "mean")) not in reductions:
                yield Objection(loss, f"there is no reduction `{reduction}`", suggest(reduction, reductions))
            if not 0 <= loss.arguments.get("label_smoothing", 0) <= 1:
                yield Objection(loss, "`label_smoothing` is out of range", "give a number from 0 to 1")

    def build(self, device: torch.device) -> nn.Module:
        return (self.model if self.loss is None else Supervised(self.model, self.loss)).to(device)


class Supervised(nn.Module):
    """An ordinary module and its loss, under the module's own names so that a checkpoint loads into it."""

    def __init__(self, module: nn.Module, loss: Callable[..., Any]) -> None:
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

    def forward(self, batch: Any, training: bool = True) -> Any:
        if not isinstance(batch, (list, tuple)) or len(batch) != 2:
            raise InputError("with the builder's `loss`, each sample must be a pair: (input, target)")
        pred = self.module(batch[0])
        return (self._loss(pred, batch[1]), pred) if training else pred

    def loss_count(self, batch: Any) -> Any:
        """The number of items that the loss is a mean over, or None if those are the samples."""
        loss = self._loss
        for part in (loss, self.module):
            if hasattr(part, "loss_count"):
                return part.loss_count(batch)
        if type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss) and vars(loss)["reduction"] == "mean":
            return count_targets(batch, loss.ignore_index, loss.weight)  # type: ignore[attr-defined]
        if loss in (nn.functional.cross_entropy, nn.functional.nll_loss):
            return count_targets(batch)
        return None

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


def is_torchs(loss: Any) -> bool:
    return getattr(loss, "__module__", None) == nn.MSELoss.__module__


def count_targets(batch: Any, ignore_index: int = -100, weight: Tensor | None = None) -> Tensor | None:
    """What torch's cross-entropy divides by."""
    target = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    counted = target != ignore_index
    return counted.sum() if weight is None else weight.to(target.device)[target[counted].long()].sum()
