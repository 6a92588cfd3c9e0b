"""The usual way to make a model."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from pydantic import NonNegativeInt
from torch import nn

from concern.config.markers import Objection, Role
from concern.errors import suggest
from structure.joined import Supervised, is_torch_loss
from structure.keywords import Keywords
from structure.label_use import DeclaredLabelUse, LossOver


@dataclass
class Builder:
    """Put a model on the device. An ordinary module is first wrapped together with its loss.

    labrig finds out in a dry run how the loss uses the labels. `label_shift`, `loss_over` and `ignore_index`
    declare that explicitly, and override what it finds.

    Args:
        model: A module with `forward(batch, training)`, or an ordinary one if `loss` or `call` is given.
        loss: Is called as `loss(model(input), target)` on `(input, target)` batches.
        call: `keywords` passes a dict batch as keyword arguments, and takes the output's `loss` and `logits`.
        inputs: With `keywords`, the batch's key for each argument. By default all are passed as they are.
        label_shift: 1 if the loss pairs each position's output with the next label, and 0 if it does not.
        loss_over: Whether the loss is a mean over the `samples`, a mean over the `labels` (with `keywords`),
            a `sum`, or is meant for each `batch` on its own, as a contrastive loss may be.
        ignore_index: With `keywords`, the label value that the model's loss ignores.
    """

    model: Annotated[nn.Module, Role("model")]
    loss: Annotated[Callable[..., Any], Role("loss", home="torch.nn")] | None = None
    call: Literal["keywords"] | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    label_shift: NonNegativeInt | None = None
    loss_over: LossOver | None = None
    ignore_index: int | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error for each key that conflicts with another key or with the model's class."""
        loss, call = arguments.get("loss"), arguments.get("call")
        if arguments.get("inputs") and not call:
            yield Objection("inputs", "`inputs` names keyword arguments", "add `call: keywords`")
        describes_labels = {
            "loss_over": arguments.get("loss_over") == "labels",
            "ignore_index": arguments.get("ignore_index") is not None,
        }
        for key, is_given in describes_labels.items():
            if is_given and (loss or not call):
                problem = f"this `{key}` describes the loss that a model gives with `call: keywords`"
                fix = (
                    "remove it; to say what another loss averages over, give the model a `loss_count` method"
                )
                yield Objection(key, problem, fix)
        if not (loss or call):
            yield from objections_to_model_without_loss(arguments["model"].component)
            if arguments.get("label_shift") is not None:
                yield Objection(
                    "label_shift", "`label_shift` needs `call: keywords` or a `loss`", "remove it"
                )
        if loss and is_torch_loss(getattr(loss, "component", None)):
            yield from objections_to_torch_loss(loss)

    def build(self, device: torch.device) -> nn.Module:
        """Return the model on the device, with the method `forward(batch, training)` that the loop calls."""
        declared = DeclaredLabelUse(
            label_shift=self.label_shift, loss_over=self.loss_over, ignore_index=self.ignore_index
        )
        if self.call == "keywords":
            return Keywords(self.model, self.loss, self.inputs, declared).to(device)
        if self.loss is not None:
            return Supervised(self.model, self.loss, declared).to(device)
        return self.model.to(device)


def objections_to_model_without_loss(model: Any) -> Iterator[Objection]:
    """Yield a config error if a model class needs the builder's `loss` or `call`, and neither was given.

    Without them, the model must compute its own loss in `forward(batch, training)`.
    """
    if str(getattr(model, "__module__", "")).partition(".")[0] in ("transformers", "peft"):
        yield Objection("model", "this model takes keyword arguments", "add `call: keywords` beside it")
    elif hasattr(model, "forward"):
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if "training" not in parameters and not takes_any:
            problem = f"{model.__name__}.forward takes no `training`, so it cannot give its own loss"
            fix = "add a `loss`, such as CrossEntropyLoss, or write `forward(self, batch, training=True)`"
            yield Objection("model", problem, fix)


def objections_to_torch_loss(loss: Any) -> Iterator[Objection]:
    """Yield a config error for a bad `reduction` or `label_smoothing` of a loss from `torch.nn`.

    `loss` is the planned constructor call. torch itself would reject these values only at the first step.
    """
    reductions = ["mean", "sum", "none"]
    if loss.component is nn.KLDivLoss:
        reductions.append("batchmean")
    if (reduction := loss.arguments.get("reduction", "mean")) not in reductions:
        yield Objection(loss, f"there is no reduction `{reduction}`", suggest(reduction, reductions))
    if not 0 <= loss.arguments.get("label_smoothing", 0) <= 1:
        yield Objection(loss, "`label_smoothing` is out of range", "give a number from 0 to 1")
