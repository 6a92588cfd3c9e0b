"""Calling a module with a dict batch as keyword arguments, as transformers' models expect."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from concern.errors import InputError, suggest
from structure.joined import NO_TARGET, Joined, cross_entropy_count

log = logging.getLogger("labrig")


class Keywords(Joined):
    """Takes `loss` and `logits` from the output. Given a `loss`, it applies that to `logits` and `labels`."""

    def __init__(self, module: nn.Module, loss: Callable[..., Any] | None, inputs: Mapping[str, str]) -> None:
        super().__init__(module, loss)
        self.inputs = inputs
        parameters = inspect.signature(self.base.forward).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        self.accepted = None if takes_any else set(parameters)
        # A cache for generating text costs memory, and would be filled twice by activation checkpointing.
        self.constants = (
            {"use_cache": False} if "use_cache" in parameters and hasattr(self.base, "config") else {}
        )
        self.left_out: set[str] = set()

    @property
    def base(self) -> Any:
        """The module, or the one that peft has put its adapters in."""
        module: Any = self.module
        return module.get_base_model() if hasattr(module, "get_base_model") else module

    def forward(self, batch: Any, training: bool = True) -> Any:
        keywords = self.keywords(batch, needs_labels=training)
        labels = keywords.pop("labels", None) if self._loss else keywords.get("labels")
        output = self.module(**self.constants | self.only_accepted(keywords))
        loss, logits = loss_and_logits(output, gives_loss=labels is not None and not self._loss)
        if not training:
            return logits
        if self._loss and labels is not None:
            loss = self._loss(logits, labels)
        if loss is None:
            cause = "the batch has no `labels`" if labels is None else "its output has none"
            raise InputError(
                f"{type(self.base).__name__} gave no loss, as {cause} (the batch has {', '.join(batch)}); "
                "name their column with `label` of tokenize_rows, which drops other columns, or with the "
                "builder's `inputs` or a collator, or give the builder a `loss`"
            )
        return loss, logits

    def keywords(self, batch: Any, needs_labels: bool = True) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise InputError(
                f"with `call: keywords`, each batch must be a dict, not a {type(batch).__name__}; "
                "to call your own module, use a result's `module`"
            )
        for name, key in self.inputs.items():
            if key not in batch and (needs_labels or name != "labels"):
                raise InputError(f"`inputs.{name}`: the batch has no `{key}`; {suggest(key, list(batch))}")
        chosen = {name: batch[key] for name, key in self.inputs.items() if key in batch}
        keywords = chosen if self.inputs else dict(batch)
        if "label" in keywords and "labels" not in keywords and "label" not in (self.accepted or ()):
            keywords["labels"] = keywords.pop("label")  # as most datasets call that column
        return keywords

    def only_accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        if self.accepted is None:
            return keywords
        if unknown := keywords.keys() - self.accepted - self.left_out:
            self.left_out |= unknown
            name = type(self.base).__name__
            log.warning(f"{name}.forward takes no {', '.join(sorted(unknown))}, so it is called without")
        return {name: value for name, value in keywords.items() if name in self.accepted}

    def count_targets(self, batch: Any) -> Any:
        keywords = self.keywords(batch)
        labels = keywords.get("shift_labels", keywords.get("labels"))
        if self._loss:
            return cross_entropy_count(self._loss, labels)
        # CTC is a mean over sequences, whatever the length of their labels.
        if not isinstance(labels, Tensor) or labels.is_floating_point() or "CTC" in type(self.base).__name__:
            return None
        if self.predicts_next_token() and labels.ndim == 2 and "shift_labels" not in keywords:
            labels = labels[:, 1:]
        config = getattr(self.base, "config", None)
        return (labels != getattr(config, "semantic_loss_ignore_index", NO_TARGET)).sum()

    def shifts_labels(self) -> bool:
        """The builder's `loss` takes the labels as they are."""
        return not self._loss and self.predicts_next_token()

    def predicts_next_token(self) -> bool:
        """Such a model shifts the labels itself, so a sequence's first label is no target."""
        base = self.base
        return hasattr(base, "can_generate") and base.can_generate() and not base.config.is_encoder_decoder


def loss_and_logits(output: Any, gives_loss: bool) -> tuple[Any, Any]:
    """An output without `logits`, such as that of question answering, stands for them as a whole."""
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits", output)
    if type(output) in (tuple, list):
        return (output[0], output[1] if len(output) > 1 else None) if gives_loss else (None, output[0])
    return getattr(output, "loss", None), getattr(output, "logits", output)
