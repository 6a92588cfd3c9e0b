"""The usual way to make a model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import nn

from concern.config.slots import Objection, Role
from concern.errors import InputError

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

    def build(self, device: torch.device) -> nn.Module:
        return (self.model if self.loss is None else Supervised(self.model, self.loss)).to(device)


class Supervised(nn.Module):
    """An ordinary module and its loss, under the module's own names so that a checkpoint loads into it."""

    def __init__(self, module: nn.Module, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self._loss = loss

    def forward(self, batch: Any, training: bool = True) -> Any:
        if not isinstance(batch, (list, tuple)) or len(batch) != 2:
            raise InputError("with the builder's `loss`, each sample must be a pair: (input, target)")
        pred = self.module(batch[0])
        return (self._loss(pred, batch[1]), pred) if training else pred

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in super().named_parameters(*args, **kwargs):
            yield name.removeprefix("module."), parameter

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self.module.state_dict(*args, **kwargs)
        if isinstance(self._loss, nn.Module):
            state.update(self._loss.state_dict(prefix=LOSS_PREFIX))
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        state = {
            key if key.startswith(LOSS_PREFIX) else f"module.{key}": one for key, one in state_dict.items()
        }
        return super().load_state_dict(state, strict, assign)
