"""How a model's loss uses integer labels: which output each is paired with, and which of them count."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

NO_TARGET = -100  # This is the default `ignore_index` of torch's cross-entropy.

LossOver = Literal["labels", "samples"]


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


@dataclass(frozen=True, kw_only=True)
class LabelUse:
    """All that is known of how a loss uses its labels.

    Args:
        pairing: None if the labels are not paired with the positions of a sequence.
        is_pairing_known: False if the labels may be paired with positions, but labrig could not find out how.
        loss_over: What the loss is a mean over, or None if that was not found.
        ignored_values: The label values that the loss ignores, such as -100.
    """

    pairing: Pairing | None = None
    is_pairing_known: bool = True
    loss_over: LossOver | None = None
    ignored_values: tuple[int, ...] = (NO_TARGET,)

    def count_targets(self, labels: Tensor) -> Tensor:
        """Return the number of labels that are neither skipped nor ignored."""
        if self.pairing and self.pairing.skipped:
            labels = labels[:, self.pairing.skipped :]
        is_target = labels != self.ignored_values[0]
        for value in self.ignored_values[1:]:
            is_target &= labels != value
        return is_target.sum()

    def description(self) -> str:
        """Describe the known facts for the log, in words that follow "the loss".

        An example is "shifts the labels by 1, and is a mean over the samples". It is "" if nothing is known.
        """
        facts = []
        if self.pairing and self.pairing.shift:
            facts.append(f"shifts the labels by {self.pairing.shift}")
        elif self.pairing:
            facts.append("does not shift the labels")
        if self.loss_over == "labels":
            facts.append(
                f"is a mean over the labels other than {' and '.join(map(str, self.ignored_values))}"
            )
        elif self.loss_over == "samples":
            facts.append("is a mean over the samples")
        return ", and ".join(facts)
