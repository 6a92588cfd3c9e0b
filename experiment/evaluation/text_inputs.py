"""Converting generated and true texts to the form that each of torchmetrics' text metrics takes."""

from typing import Any

from torch import nn

from concern.code_origin import is_library_instance


def are_texts(values: Any) -> bool:
    """Return whether a batch's output is a list of texts, in which None stands for a missing one."""
    return isinstance(values, list | tuple) and all(isinstance(value, str | None) for value in values)


def text_arguments(metric: nn.Module, texts: Any, targets: Any) -> tuple[Any, Any] | None:
    """Return the arguments of a metric's `update`, or None if no sample has both a text and a target.

    A target is a text, or a list of texts that are all right. BLEU always gets lists, since it would take
    each character of a plain text for a reference.
    """
    pairs = [pair for pair in zip(texts, targets, strict=True) if None not in pair]
    if not pairs:
        return None
    texts, targets = map(list, zip(*pairs, strict=True))
    references = [[target] if isinstance(target, str) else target for target in targets]
    if holds_metric(metric, "BLEUScore"):
        return texts, references
    if holds_metric(metric, "SQuAD"):
        return (
            [{"id": str(index), "prediction_text": text} for index, text in enumerate(texts)],
            [{"id": str(index), "answers": {"text": right}} for index, right in enumerate(references)],
        )
    return texts, targets


def holds_metric(metric: nn.Module, class_name: str) -> bool:
    """Return whether a metric, or one inside it, is of this class of `torchmetrics.text`."""
    return any(is_library_instance(part, "torchmetrics.text", class_name) for part in metric.modules())
