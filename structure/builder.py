"""The usual way to make a model."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from torch import nn

from concern.config.slots import Objection, Role
from concern.errors import suggest
from structure.joined import Supervised, is_torchs
from structure.keywords import Keywords


@dataclass
class Builder:
    """Put a model on the device, joined to a loss if it is an ordinary module.

    Args:
        model: Has `forward(batch, training)`, unless `loss` or `call` is given.
        loss: Called as `loss(model(input), target)` on `(input, target)` batches.
        call: `keywords` passes a dict batch as keyword arguments, and takes the output's `loss` and `logits`.
        inputs: With `keywords`: the batch's key for each argument; by default all are passed as they are.
    """

    model: Annotated[nn.Module, Role("model")]
    loss: Annotated[Callable[..., Any], Role("loss", home="torch.nn")] | None = None
    call: Literal["keywords"] | None = None
    inputs: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        model = arguments["model"].component
        if arguments.get("inputs") and not arguments.get("call"):
            yield Objection("inputs", "`inputs` names keyword arguments", "add `call: keywords`")
        if not (arguments.get("loss") or arguments.get("call")) and is_from_transformers(model):
            yield Objection("model", "this model takes keyword arguments", "add `call: keywords` beside it")
        elif not (arguments.get("loss") or arguments.get("call")) and hasattr(model, "forward"):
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
        if self.call == "keywords":
            return Keywords(self.model, self.loss, self.inputs).to(device)
        return (self.model if self.loss is None else Supervised(self.model, self.loss)).to(device)


def is_from_transformers(component: Any) -> bool:
    return str(getattr(component, "__module__", "")).partition(".")[0] in ("transformers", "peft")
