"""Calling a module with a dict batch as keyword arguments, as transformers' models expect."""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from concern.errors import InputError, suggest
from structure.joined import Joined, cross_entropy_count
from structure.label_trace import is_integer_tensor
from structure.label_use import DeclaredLabelUse, LabelUse

log = logging.getLogger("labrig")


class Keywords(Joined):
    """A model that calls its module with a dict batch as keywords, and reads `loss` and `logits`.

    If the builder has a `loss`, that is applied to the logits and the batch's `labels` instead.

    Args:
        inputs: The batch's key for each argument. If it is empty, all keys are passed as they are.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[..., Any] | None,
        inputs: Mapping[str, str],
        declared: DeclaredLabelUse,
    ) -> None:
        super().__init__(module, loss, declared)
        self.inputs = inputs
        base = without_adapters(module)
        self.base_name = type(base).__name__
        parameters = inspect.signature(base.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.accepted_names = None if takes_any else set(parameters)
        # A cache for generating text costs memory, and would be filled twice by activation checkpointing.
        self.constants = {"use_cache": False} if "use_cache" in parameters else {}
        self.left_out_names: set[str] = set()

    def forward(self, batch: Any, training: bool = True) -> Any:
        """Return `(loss, logits)` in training, and otherwise the logits, which need no labels."""
        keywords = self.keywords(batch, needs_labels=training)
        if not training:
            if self._loss:
                keywords.pop("labels", None)
            return self.call_module(keywords)[1]
        has_labels = keywords.get("labels") is not None
        loss, logits = self.loss_and_logits(keywords)
        if loss is None:
            cause = "its output has none" if has_labels else "the batch has no `labels`"
            raise InputError(
                f"{self.base_name} gave no loss, as {cause} (the batch has {', '.join(batch)}); "
                "name their column with `label` of tokenize_rows, which drops other columns, or with the "
                "builder's `inputs` or a collator, or give the builder a `loss`. A module with a loss of its "
                "own can return a dict with `loss` and `logits`"
            )
        return loss, logits

    def loss_and_logits(self, keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Return the builder's loss or else the module's, which may be None, and the logits.

        With the builder's loss, `labels` is taken out of `keywords`, since the module must not get them.
        """
        labels = keywords.pop("labels", None) if self._loss else None
        loss, logits = self.call_module(keywords)
        if self._loss and labels is not None:
            loss = self._loss(logits, labels)
        return loss, logits

    def call_module(self, keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Call the module, and return its loss, which is None if it gives none, and its logits.

        An output that has no `logits`, such as that of question answering, stands for them as a whole.
        """
        output = self.module(**self.constants | self.only_accepted(keywords))
        if isinstance(output, Mapping):
            return output.get("loss"), output.get("logits", output)
        if type(output) in (tuple, list):
            return self.split_tuple(output, was_given_labels="labels" in keywords)
        return getattr(output, "loss", None), getattr(output, "logits", output)

    def split_tuple(self, output: Sequence[Any], was_given_labels: bool) -> tuple[Any, Any]:
        """Return the loss and the logits among the items that a module returned. Either may be None.

        The loss is the first tensor without axes, and the logits are the first other item, in either order.
        """
        numbers = [item for item in output if is_single_number(item)]
        other_items = [item for item in output if item is not None and not is_single_number(item)]
        if numbers and not self._loss and (len(numbers) > 1 or output[0] is not numbers[0]):
            self.note_once(
                f"the first single number in the tuple that {self.base_name} returns is taken as its loss; "
                "a dict with `loss` and `logits`, or the builder's `loss`, can give another"
            )
        # The logits of a batch of one sample may have been squeezed to a single number.
        if not other_items:
            other_items = numbers[1:] if was_given_labels else numbers
        loss = numbers[0] if numbers else None
        return loss, other_items[0] if other_items else None

    def keywords(self, batch: Any, needs_labels: bool = True) -> dict[str, Any]:
        """Return the keyword arguments for a batch: all its keys, or those that `inputs` picks."""
        if not isinstance(batch, Mapping):
            raise InputError(
                f"with `call: keywords`, each batch must be a dict, not a {type(batch).__name__}; "
                "to call your own module, use a result's `module`"
            )
        for name, key in self.inputs.items():
            if key not in batch and (needs_labels or name != "labels"):
                raise InputError(f"`inputs.{name}`: the batch has no `{key}`; {suggest(key, list(batch))}")
        if self.inputs:
            keywords = {name: batch[key] for name, key in self.inputs.items() if key in batch}
        else:
            keywords = dict(batch)
        if "label" in keywords and "labels" not in keywords and "label" not in (self.accepted_names or ()):
            keywords["labels"] = keywords.pop("label")  # Most datasets call that column `label`.
            if needs_labels:
                self.note_once("the batch's `label` is passed as `labels`; `inputs` can name another key")
        return keywords

    def only_accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords that the module's `forward` takes, and warn once of each other one."""
        if self.accepted_names is None:
            return keywords
        if unknown_names := keywords.keys() - self.accepted_names - self.left_out_names:
            self.left_out_names |= unknown_names
            names = ", ".join(sorted(unknown_names))
            log.warning(f"{self.base_name}.forward takes no {names}, so it is called without")
        return {name: value for name, value in keywords.items() if name in self.accepted_names}

    def labels_name(self, keywords: dict[str, Any]) -> str:
        """Return the keyword that holds the loss's targets. For transformers, `shift_labels` wins."""
        is_accepted = self.accepted_names is None or "shift_labels" in self.accepted_names
        return "shift_labels" if "shift_labels" in keywords and is_accepted and not self._loss else "labels"

    def labels_of(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return None
        keywords = self.keywords(batch)
        return keywords.get(self.labels_name(keywords))

    def forward_with_labels(self, batch: Any, labels: Tensor) -> tuple[Any, Any]:
        keywords = self.keywords(batch)
        return self.loss_and_logits(keywords | {self.labels_name(keywords): labels})

    def prepare_count(self, batch: Any) -> LabelUse | None:
        labels = self.labels_of(batch)
        if self._loss or getattr(self.module, "loss_count", None) or not self.counts_by_use(labels):
            return None
        return self.label_use(batch, labels)

    def counts_by_use(self, labels: Any) -> bool:
        """Return whether the count of these labels depends on how the module's own loss uses them."""
        return self.declared.loss_over != "samples" and is_integer_tensor(labels)

    def count_targets(self, batch: Any) -> Any:
        labels = self.labels_of(batch)
        if self._loss:
            return cross_entropy_count(self._loss, labels)
        if not self.counts_by_use(labels):
            return None
        use = self.label_use(batch, labels)
        self.require_pairing(use)
        if use.loss_over == "samples":
            return None
        if use.loss_over is None:
            self.note_once(
                f"batches are weighted by their labels other than {use.ignored_values[0]}; if the loss is a "
                "mean over something else, set the builder's `loss_over` or `ignore_index`"
            )
        return use.count_targets(labels)


def is_single_number(value: Any) -> bool:
    """Return whether the value is a tensor without axes, as a loss is."""
    return isinstance(value, Tensor) and not value.ndim


def without_adapters(module: Any) -> nn.Module:
    """Return the model that peft has put its adapters in, or the module itself if it is not peft's."""
    peft = sys.modules.get("peft")
    return module.get_base_model() if peft and isinstance(module, peft.PeftModel) else module
