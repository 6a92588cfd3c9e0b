"""How a model's loss uses integer labels: which output each is paired with, and which of them count."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

NO_TARGET = -100  # This is the default `ignore_index` of torch's cross-entropy.

LossOver = Literal["labels", "samples"]


@dataclass(frozen=True, kw_only=True)
class DeclaredLabelUse:
    """The builder's keys on labels, which `Builder` explains. None leaves a fact to be observed."""

    label_shift: int | None = None
    loss_over: LossOver | None = None
    ignore_index: int | None = None


@dataclass(frozen=True)
class Pairing:
    """Which position of a sequence's output predicts each of its labels.

    Args:
        shift: How many positions before its own a label is predicted: 1 for next-token prediction.
        skipped: How many labels at the start are no targets. A model that shifts usually skips the first.
        has_prefix: Whether positions beyond the number of labels come first, as virtual tokens do, or last.
        class_axis: The axis of the logits that holds the classes, which is 1 or -1.
    """

    shift: int
    skipped: int
    has_prefix: bool = True
    class_axis: int = -1

    def offset(self, positions: int, labels: int) -> int:
        """Return what must be added to a label's index to get the index of the position that predicts it."""
        prefix = max(positions - labels, 0) if self.has_prefix else 0
        return prefix - self.shift

    def fits(self, positions: int, labels: int) -> bool:
        """Return whether an output with this many positions has one for each label that is not skipped."""
        offset = self.offset(positions, labels)
        return self.skipped + offset >= 0 and labels + offset <= positions

    def positions_of(self, output: Tensor) -> int:
        """Return the number of positions in each sequence of an output, with or without a class axis."""
        return output.shape[self.position_axis(output)]

    def position_axis(self, output: Tensor) -> int:
        return 2 if self.class_axis == 1 and output.ndim == 3 else 1

    def paired_output(self, output: Tensor, labels: int) -> Tensor:
        """Return the positions of the output that predict `labels[:, skipped:]`, in the same order."""
        first_position = self.skipped + self.offset(self.positions_of(output), labels)
        return output.narrow(self.position_axis(output), first_position, max(labels - self.skipped, 0))


@dataclass(frozen=True, kw_only=True)
class LabelUse:
    """All that is known of how a loss uses its labels.

    Args:
        pairing: None if the labels are not paired with the positions of a sequence.
        is_pairing_known: False if they may be, but in a way that was not found.
        loss_over: What the loss is a mean over, or None if that was not found.
        ignored_values: The label values that are no targets.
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
        """Return the facts that are known as the end of a sentence that begins "the loss"."""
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
