"""Finding out how a model's loss uses its labels, by running the model on one batch.

Most losses call torch's cross-entropy, and one pass shows which logits and labels that call gets. Smoothing,
an auxiliary term or an untrained model cannot blur that. For any other loss the batch is given other labels,
and the pairing is the one that explains how the loss then changes.

Where the batch's labels leave a doubt, made-up ones take their place. So the answer depends on the model's
code, and not on the batch or on how far the model has been trained.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from structure.label_trace import CrossEntropyCall, LabelTrace, token_losses
from structure.label_use import NO_TARGET, DeclaredLabelUse, LabelUse, LossOver, Pairing

# Runs the model on the batch with these labels in place of its own, and returns the loss and the logits.
# Given twice as many rows as the batch has, it runs on two copies of the batch.
RunWithLabels = Callable[[Tensor], tuple[Any, Any]]

OBSERVED_SHIFTS = (0, 1)
MOST_UNEXPLAINED = 0.1  # This share of the changes in the loss may be left unexplained by its true pairing.
RATIO_TOLERANCE = 0.1


class Inconclusive(Exception):
    """The model failed on made-up labels, or gave no finite loss for them."""


@dataclass(frozen=True)
class ForwardPass:
    """The labels that a model was given, what it returned, and what it did with the labels."""

    labels: Tensor
    loss: float
    logits: Any
    trace: LabelTrace


class LabelObserver:
    """Runs a model on a batch's labels, and on made-up ones if need be, to tell how its loss uses them."""

    def __init__(self, run: RunWithLabels, labels: Tensor, declared: DeclaredLabelUse) -> None:
        self.run = run
        self.declared = declared
        self.first_pass = self.forward(labels)
        logits = self.first_pass.logits
        self.is_sequence = (
            labels.ndim == 2
            and isinstance(logits, Tensor)
            and logits.ndim == 3
            and len(logits) == len(labels)
        )

    def label_use(self) -> LabelUse:
        """Return what can be observed. A declared `label_shift` limits the pairings that are tried."""
        if use := self.use_by_cross_entropy():
            return use
        if self.first_pass.trace.reaches_ctc:
            return LabelUse(loss_over="samples")
        if self.is_sequence:
            return self.use_by_relabelling()
        labels, logits = self.first_pass.labels, self.first_pass.logits
        is_elementwise = isinstance(logits, Tensor) and logits.shape == labels.shape
        return LabelUse(is_pairing_known=labels.ndim != 2 or is_elementwise)

    def forward(self, labels: Tensor) -> ForwardPass:
        """Run the model with these labels. The loss is NaN if the model gives none."""
        given_labels = labels.clone()  # The model may change them in place.
        with LabelTrace(given_labels) as trace:
            loss, logits = self.run(given_labels)
        value = loss.float().mean().item() if isinstance(loss, Tensor) else math.nan
        return ForwardPass(labels, value, logits, trace)

    def forward_made_up(self, labels: Tensor) -> ForwardPass:
        """Run the model with made-up labels. Raise Inconclusive if it cannot give a finite loss for them."""
        try:
            forward_pass = self.forward(labels)
        except Exception as error:
            raise Inconclusive from error
        if not math.isfinite(forward_pass.loss):
            raise Inconclusive
        return forward_pass

    def candidates(self) -> list[Pairing]:
        """Return the pairings that the shapes allow. Of those that pair alike, only the first is listed."""
        labels, logits = self.first_pass.labels, self.first_pass.logits
        shifts = OBSERVED_SHIFTS if self.declared.label_shift is None else (self.declared.label_shift,)
        if labels.ndim != 2:
            return [Pairing(0, 0)]
        if not self.is_sequence:
            return [Pairing(shift, shift) for shift in shifts]
        length = labels.shape[1]
        class_axes = (-1, 1) if logits.shape[2] == length else (-1,)
        pairings: dict[tuple[int, int, int], Pairing] = {}
        for class_axis, has_prefix, shift in product(class_axes, (True, False), shifts):
            for skipped in (0, shift):
                pairing = Pairing(shift, skipped, has_prefix, class_axis)
                positions = pairing.positions_of(logits)
                if pairing.fits(positions, length):
                    pairings.setdefault((class_axis, pairing.offset(positions, length), skipped), pairing)
        return list(pairings.values())

    def special_values(self) -> list[int]:
        """Return the label values that the model may treat as no target, the likeliest first."""
        trace, labels = self.first_pass.trace, self.first_pass.labels
        values = [call.ignore_index for call in trace.cross_entropies]
        values += trace.compared_values + labels[labels < 0].unique().tolist()
        return list(dict.fromkeys(values))

    def usable_classes(self) -> Tensor:
        """Return the classes that made-up labels may have. Raise Inconclusive if there is none."""
        labels, logits = self.first_pass.labels, self.first_pass.logits
        candidates = self.candidates() if self.is_sequence else []
        class_count = min((logits.shape[pairing.class_axis] for pairing in candidates), default=2)
        classes = torch.arange(class_count)
        classes = classes[~torch.isin(classes, torch.tensor(self.special_values(), dtype=torch.long))]
        if not len(classes):
            raise Inconclusive
        return classes.to(labels.device)

    def random_labels(self, copies: int = 1) -> Tensor:
        """Return labels from a fixed seed for this many copies of the batch. None of them is ignored."""
        labels, classes = self.first_pass.labels, self.usable_classes()
        shape = (copies * len(labels), *labels.shape[1:])
        choices = torch.randint(len(classes), shape, generator=torch.Generator().manual_seed(0))
        return classes[choices.to(labels.device)].to(labels.dtype)

    def use_by_cross_entropy(self) -> LabelUse | None:
        """Return the use of the labels if just one pairing explains the calls of torch's cross-entropy."""
        if not self.first_pass.trace.cross_entropies:
            return None
        matches = self.matching_calls(self.first_pass)
        try:
            if len(matches) != 1:
                matches = self.matching_calls(self.forward_made_up(self.random_labels()))
        except Inconclusive:
            return None
        if len(matches) != 1:
            return None
        ((pairing, call),) = matches.items()
        use = LabelUse(pairing=pairing if self.is_sequence or pairing.shift else None)
        if call.is_mean:
            return replace(use, loss_over="labels", ignored_values=self.values_dropped_before(call))
        return self.with_averaging(replace(use, ignored_values=(call.ignore_index,)))

    def matching_calls(self, forward_pass: ForwardPass) -> dict[Pairing, CrossEntropyCall]:
        """Return the pairings that give exactly the targets and logits of a cross-entropy, with that call."""
        matches: dict[Pairing, CrossEntropyCall] = {}
        for pairing, call in product(self.candidates(), with_joined_call(forward_pass.trace.cross_entropies)):
            if pairing not in matches and self.explains(pairing, call, forward_pass):
                matches[pairing] = call
        return matches

    def explains(self, pairing: Pairing, call: CrossEntropyCall, forward_pass: ForwardPass) -> bool:
        """Return whether the pairing gives a call's targets and losses, by rows or by columns."""
        labels = forward_pass.labels
        targets = labels[:, pairing.skipped :] if pairing.skipped else labels
        orders: list[Callable[[Tensor], Tensor]] = [torch.flatten]
        if labels.ndim == 2:
            orders.append(lambda table: table.T.flatten())
        for in_order in orders:
            is_target = in_order(targets) != call.ignore_index
            if not torch.equal(in_order(targets)[is_target].long(), call.targets.long().to(labels.device)):
                continue
            if not self.is_sequence:
                return True
            losses = in_order(paired_losses(pairing, forward_pass))[is_target]
            if torch.allclose(losses, call.losses.to(labels.device), rtol=1e-6, atol=1e-5):
                return True
        return False

    def values_dropped_before(self, call: CrossEntropyCall) -> tuple[int, ...]:
        """Return the call's `ignore_index`, and each other label value that the model keeps from the call."""
        values = [call.ignore_index]
        for value in self.first_pass.trace.compared_values:
            if value == call.ignore_index:
                continue
            try:
                trace = self.forward(torch.full_like(self.first_pass.labels, value)).trace
            except Exception:  # The model does not take this value, so no batch can have it.
                continue
            if not all(len(later_call.targets) for later_call in trace.cross_entropies):
                values.append(value)
        return tuple(values)

    def use_by_relabelling(self) -> LabelUse:
        """Return the use of a sequence's labels, from how the loss changes when they do."""
        try:
            pairing = self.pairing_by_relabelling()
        except Inconclusive:
            return LabelUse(is_pairing_known=False)
        return self.with_averaging(LabelUse(pairing=pairing))

    def pairing_by_relabelling(self) -> Pairing:
        """Return the pairing whose cross-entropy moves with the model's loss. Raise Inconclusive if none
        does.

        Each pairing is given the labels that it finds likeliest and least likely. That sets the pairings far
        apart even in an untrained model, and a term that does not depend on the labels drops out.
        """
        candidates = self.candidates()
        # Whether the first labels are skipped makes too little difference here, so it is tried afterwards.
        pairings = [pairing for pairing in candidates if pairing.skipped == pairing.shift]
        pairings = list({self.alignment_of(pairing): pairing for pairing in pairings}.values())
        base = self.forward_made_up(self.random_labels())
        losses: list[float] = []
        cross_entropies: dict[Pairing, list[float]] = {pairing: [] for pairing in pairings}
        for forward_pass in self.relabelled_passes(base, pairings):
            losses.append(forward_pass.loss)
            for pairing in pairings:
                cross_entropies[pairing].append(paired_losses(pairing, forward_pass).mean().item())
        best = best_explanation(losses, cross_entropies)
        alike = [pairing for pairing in candidates if self.alignment_of(pairing) == self.alignment_of(best)]
        unskipped = [pairing for pairing in alike if not pairing.skipped]
        if best.skipped and unskipped and self.uses_first_label(base):
            return unskipped[0]
        return best

    def alignment_of(self, pairing: Pairing) -> tuple[int, int]:
        """Return the pairing's class axis, and its offset between labels and positions in this batch."""
        positions = pairing.positions_of(self.first_pass.logits)
        return pairing.class_axis, pairing.offset(positions, self.first_pass.labels.shape[1])

    def relabelled_passes(self, base: ForwardPass, pairings: list[Pairing]) -> Iterator[ForwardPass]:
        """Yield `base`, and then the passes with each pairing's likeliest and least likely labels."""
        yield base
        for pairing in pairings:
            for targets in self.extreme_targets(pairing, base):
                labels = base.labels.clone()
                labels[:, pairing.skipped :] = targets
                yield self.forward_made_up(labels)

    def extreme_targets(self, pairing: Pairing, forward_pass: ForwardPass) -> tuple[Tensor, Tensor]:
        """Return the likeliest and the least likely class for each label that the pairing does not skip."""
        classes = self.usable_classes()
        logits = paired_logits(pairing, forward_pass).to(classes.device)[..., classes]
        return classes[logits.argmax(-1)], classes[logits.argmin(-1)]

    def uses_first_label(self, base: ForwardPass) -> bool:
        """Return whether the loss changes when the first label of each sequence does."""
        classes, labels = self.usable_classes(), base.labels.clone()
        labels[:, 0] = torch.where(labels[:, 0] == classes[0], classes[-1], classes[0])
        return self.forward_made_up(labels).loss != base.loss

    def with_averaging(self, use: LabelUse) -> LabelUse:
        """Return `use` with what the loss is a mean over and the values that it ignores, if they show."""
        if not (self.is_sequence and use.pairing):
            return use
        try:
            loss_over, ignored_values = self.averaging_by_masking(use.pairing)
        except Inconclusive:
            return use
        return replace(use, loss_over=loss_over, ignored_values=ignored_values or use.ignored_values)

    def averaging_by_masking(self, pairing: Pairing) -> tuple[LossOver | None, tuple[int, ...]]:
        """Return what the loss is a mean over, or None if that does not show, and the values that it ignores.

        When labels are ignored, each remaining one weighs more in a mean. It gains with all of the batch's
        ignored labels in a mean over labels, and only with those of its own sequence in a mean over samples.
        """
        labels = self.random_labels(copies=2 if len(self.first_pass.labels) == 1 else 1)
        rows, length = len(labels), labels.shape[1] - pairing.skipped
        if length < 2:
            raise Inconclusive
        kept_in_first_row = max(length // 4, 1)
        kept_in_other_rows = max(length // 2, 2)
        expected_gains: dict[LossOver, float] = {
            "labels": rows * length / (kept_in_first_row + (rows - 1) * kept_in_other_rows),
            "samples": length / kept_in_first_row,
        }
        full_weight = self.weight_of_last_labels(pairing, labels, kept_in_first_row)
        loss_over: LossOver | None = None
        ignored_values = []
        for value in self.values_to_mask_with():
            masked = labels.clone()
            masked[0, :-kept_in_first_row] = value
            masked[1:, :-kept_in_other_rows] = value
            try:
                gain = self.weight_of_last_labels(pairing, masked, kept_in_first_row) / full_weight
            except Inconclusive:
                continue
            for kind, expected_gain in expected_gains.items():
                if math.isclose(gain, expected_gain, rel_tol=RATIO_TOLERANCE):
                    loss_over = kind
                    ignored_values.append(value)
        if loss_over is None and full_weight * rows > 1 - 3 * RATIO_TOLERANCE:
            return "samples", ()  # A sequence's labels are summed, since none is divided by their number.
        return loss_over, tuple(ignored_values)

    def values_to_mask_with(self) -> list[int]:
        """Return the values that the loss may ignore, and that are safe to try as labels."""
        values = self.special_values()
        if self.declared.ignore_index is not None:
            return [self.declared.ignore_index]
        # On a GPU, an index that is out of range is no exception to catch: it ends the process.
        if NO_TARGET not in values and self.first_pass.labels.is_cpu:
            values.append(NO_TARGET)
        return values

    def weight_of_last_labels(self, pairing: Pairing, labels: Tensor, count: int) -> float:
        """Return the factor with which the first sequence's last `count` labels enter the model's loss."""
        losses, cross_entropies = [], []
        for targets in self.extreme_targets(pairing, self.forward_made_up(labels)):
            changed_labels = labels.clone()
            changed_labels[0, -count:] = targets[0, -count:]
            forward_pass = self.forward_made_up(changed_labels)
            losses.append(forward_pass.loss)
            cross_entropies.append(paired_losses(pairing, forward_pass)[0, -count:].sum().item())
        if losses[0] == losses[1] or cross_entropies[0] == cross_entropies[1]:
            raise Inconclusive
        return (losses[1] - losses[0]) / (cross_entropies[1] - cross_entropies[0])


def with_joined_call(calls: list[CrossEntropyCall]) -> list[CrossEntropyCall]:
    """Return the calls, and if there are several, one more that stands for a loss that is taken in parts."""
    if len(calls) < 2:
        return calls
    device = calls[0].targets.device
    targets = torch.cat([call.targets.to(device) for call in calls])
    losses = torch.cat([call.losses.to(device) for call in calls])
    return [*calls, CrossEntropyCall(targets, losses, calls[0].ignore_index, is_mean=False)]


def paired_logits(pairing: Pairing, forward_pass: ForwardPass) -> Tensor:
    """Return the logits that the pairing gives to the labels, as samples × labels × classes."""
    logits = pairing.paired_output(forward_pass.logits, forward_pass.labels.shape[1])
    return logits.movedim(pairing.class_axis, -1)


def paired_losses(pairing: Pairing, forward_pass: ForwardPass) -> Tensor:
    """Return the cross-entropy of each label that the pairing does not skip, as samples × labels."""
    return token_losses(paired_logits(pairing, forward_pass), forward_pass.labels[:, pairing.skipped :])


def best_explanation(losses: list[float], cross_entropies: dict[Pairing, list[float]]) -> Pairing:
    """Return the pairing whose cross-entropies follow the losses closely, and far better than any other's.

    Raise Inconclusive if there is no such pairing.
    """
    unexplained = {}
    for pairing, values in cross_entropies.items():
        correlation = torch.tensor([losses, values], dtype=torch.float64).corrcoef()[0, 1].item()
        unexplained[pairing] = 1 - correlation**2 if correlation > 0 else 1
    ranking = sorted(unexplained, key=lambda pairing: unexplained[pairing])
    if not ranking or unexplained[ranking[0]] > MOST_UNEXPLAINED:
        raise Inconclusive
    rounding = 1e-5
    if len(ranking) > 1 and unexplained[ranking[1]] < 4 * unexplained[ranking[0]] + rounding:
        raise Inconclusive
    return ranking[0]
