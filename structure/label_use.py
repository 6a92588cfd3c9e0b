"""How a model's loss uses integer labels: which output each is paired with, and which of them count."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

NO_TARGET = -100  # This is the default `ignore_index` of torch's cross-entropy.

LossOver = Literal["labels", "samples", "batch", "sum"]


@dataclass(frozen=True, kw_only=True)
class DeclaredLabelUse:
    """What the user declared about the labels in `Builder`'s keys. None means that labrig observes it."""

    label_shift: int | None = None
    loss_over: LossOver | None = None
    ignore_index: int | None = None


@dataclass(frozen=True)
class Pairing:
    """An alignment of a sequence's output with its labels: which position predicts each label.

    Args:
        shift: Output position `i` predicts label `i + shift`. It is 1 for next-token prediction.
        skipped: How many labels at the start are not targets. A model that shifts usually skips the first.
        has_prefix: If the output is longer than the labels, whether its extra positions come first, as prompt
            tuning's virtual tokens do, or last.
        class_axis: The axis of the logits that holds the classes, which is 1 or -1.
    """

    shift: int
    skipped: int
    has_prefix: bool = True
    class_axis: int = -1

    def offset(self, output_length: int, label_length: int) -> int:
        """Return the offset such that output position `i + offset` predicts label `i`.

        It is -1 for next-token prediction, plus the length of any prefix that only the output has.
        """
        prefix = max(output_length - label_length, 0) if self.has_prefix else 0
        return prefix - self.shift

    def fits(self, output_length: int, label_length: int) -> bool:
        """Return whether the output is long enough to have a position for each label that is not skipped."""
        offset = self.offset(output_length, label_length)
        return self.skipped + offset >= 0 and label_length + offset <= output_length

    def positions_of(self, output: Tensor) -> int:
        """Return the sequence length of a model's output, which may or may not have a class axis."""
        return output.shape[self.position_axis(output)]

    def position_axis(self, output: Tensor) -> int:
        """Return the output's sequence axis: 2 for (batch, classes, length), and otherwise 1."""
        return 2 if self.class_axis == 1 and output.ndim == 3 else 1

    def paired_output(self, output: Tensor, label_length: int) -> Tensor:
        """Return the slice of the output that predicts `labels[:, skipped:]`, position by position."""
        first_position = self.skipped + self.offset(self.positions_of(output), label_length)
        return output.narrow(self.position_axis(output), first_position, max(label_length - self.skipped, 0))


@dataclass(frozen=True)
class Mask:
    """A tensor of the batch that selects or weights the labels, with a value for each label or each sample.

    Args:
        key: The model's keyword argument that holds the tensor.
        is_inverted: Whether the labels count where the tensor is zero, as with a padding mask.
        follows_outputs: For a loss that shifts, whether each value belongs to the output at its position,
            and not to the label there.
    """

    key: str
    is_inverted: bool = False
    follows_outputs: bool = False

    def weights(self, values: Tensor, labels: Tensor, skipped: int) -> Tensor:
        """Return the weight in the loss that the mask tensor `values` gives to each label.

        The result broadcasts to `labels[:, skipped:]`, where `skipped` is the number of leading labels that a
        shifting loss leaves out.
        """
        if self.is_inverted:
            values = values == 0
        elif not values.is_floating_point():
            values = values != 0
        if values.numel() != labels.numel():
            return values.reshape(-1, *[1] * (labels.ndim - 1))
        values = values.reshape(labels.shape)
        if not skipped:
            return values
        return values[:, :-skipped] if self.follows_outputs else values[:, skipped:]


@dataclass(frozen=True, kw_only=True)
class LabelUse:
    """All that is known of how a loss uses its labels.

    Args:
        pairing: None if the labels are not paired with the positions of a sequence.
        is_pairing_known: False if the labels may be paired with positions, but labrig could not find out how.
        count_needs_pairing: False if a dry run found the count although the pairing is unknown.
        loss_over: What the loss is a mean over, or None if that was not found.
        ignored_values: The label values that the loss ignores, such as -100.
        mask: The batch's tensor that selects or weights the labels in the mean, if there is one.
        class_weights: The weight of each class, if the loss divides by the sum of its labels' weights.
        is_count_known: False if a dry run showed that the loss is a mean over nothing that labrig can count.
        is_count_untested: True if no dry run could test the count: the batch cannot be split into samples,
            the model fails on one sample, or its loss is random even in eval mode. It is also True if a count
            fits only roughly in half precision, or only while no label is ignored, as none was in the batch.
    """

    pairing: Pairing | None = None
    is_pairing_known: bool = True
    count_needs_pairing: bool = True
    loss_over: LossOver | None = None
    ignored_values: tuple[int, ...] = (NO_TARGET,)
    mask: Mask | None = None
    class_weights: Tensor | None = None
    is_count_known: bool = True
    is_count_untested: bool = False

    def count_targets(self, labels: Tensor, keywords: Mapping[str, Any]) -> Tensor:
        """Return the number of labels that are not skipped, ignored or masked, or the sum of their weights.

        `keywords` holds the model's arguments for the batch, among which the mask is looked up.
        """
        skipped = self.pairing.skipped if self.pairing else 0
        targets = labels[:, skipped:] if skipped else labels
        weights = torch.ones_like(targets, dtype=torch.bool)
        for value in self.ignored_values:
            weights &= targets != value
        if self.class_weights is not None:
            classes = targets.long().clamp(0, len(self.class_weights) - 1)
            weights = weights * self.class_weights.to(labels.device, torch.float32)[classes]
        if self.mask and (values := keywords.get(self.mask.key)) is not None:
            weights = weights * self.mask.weights(values, labels, skipped)
        return weights.sum(dtype=torch.float32 if weights.is_floating_point() else None)

    def description(self) -> str:
        """Describe the known facts for the log, in words that follow "the loss".

        An example is "shifts the labels by 1, and is a mean over the samples". It is "" if nothing is known.
        """
        facts = []
        if self.pairing and self.pairing.shift:
            facts.append(f"shifts the labels by {self.pairing.shift}")
        elif self.pairing:
            facts.append("does not shift the labels")
        if self.is_count_known and self.loss_over == "labels":
            ignored = " and ".join(map(str, self.ignored_values))
            mean = (
                f"is a mean over the labels other than {ignored}" if ignored else "is a mean over all labels"
            )
            if self.mask:
                mean += f", masked by `{self.mask.key}`"
            if self.class_weights is not None:
                mean += ", with class weights"
            facts.append(mean)
        elif self.is_count_known and self.loss_over == "samples":
            facts.append("is a mean over the samples")
        elif self.loss_over == "sum":
            facts.append("is a sum")
        return ", and ".join(facts)
