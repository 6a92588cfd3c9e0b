"""Finding out how a model's loss uses its labels, by running the model on one batch.

The main question is the pairing: which position of the output predicts each label. Most losses call torch's
cross-entropy, and one forward pass shows which logits and labels that call gets. Label smoothing, an
auxiliary term or an untrained model cannot obscure that. Any other loss is run again with different labels,
and the pairing is the one that explains how the loss changes.

Where the batch's own labels are ambiguous, synthetic labels are used instead. So the answer depends on the
model's code, and not on the batch or on how far the model has been trained.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from structure.label_trace import CrossEntropyCall, LabelTrace, token_losses
from structure.label_use import NO_TARGET, DeclaredLabelUse, LabelUse, LossOver, Pairing

# Runs the model on the batch with these labels instead of its own, and returns the loss and the logits.
# Given twice as many rows as the batch has, it runs on two copies of the batch.
RunWithLabels = Callable[[Tensor], tuple[Any, Any]]

OBSERVED_SHIFTS = (0, 1)
MAX_UNEXPLAINED_VARIANCE = 0.1  # The true pairing may leave this fraction of the loss's variance unexplained.
RATIO_TOLERANCE = 0.1


class Inconclusive(Exception):
    """A probe gave no answer, for example because the model failed on synthetic labels."""


@dataclass(frozen=True)
class ForwardPass:
    """The labels that a model was given, what it returned, and what it did with the labels."""

    labels: Tensor
    loss: float
    logits: Any
    trace: LabelTrace


class LabelObserver:
    """Probes a model with real and synthetic labels, to find out how its loss uses them.

    Args:
        run: Runs the model on the batch with the given labels, and returns the loss and the logits.
        labels: The batch's own labels. The constructor runs the model on them once, as `first_pass`.
        declared: The facts that the user set on the builder.
    """

    def __init__(self, run: RunWithLabels, labels: Tensor, declared: DeclaredLabelUse) -> None:
        """Run the model once on the batch's real `labels`, as the baseline for probing its loss.

        `run` takes labels and returns the loss and the logits. `declared` holds what the user has set.
        """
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
        """Return how the loss aligns, averages and ignores the labels, as far as that can be observed.

        The traced calls of torch's cross-entropy are tried first. CTC counts as a mean over samples. Any
        other loss over sequences is probed with synthetic labels. A declared `label_shift` limits the
        alignments that are tried.
        """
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
        """Run the model with these labels, tracing their use. The loss is NaN if the model gives none."""
        given_labels = labels.clone()  # The model may change them in place.
        with LabelTrace(given_labels) as trace:
            loss, logits = self.run(given_labels)
        value = loss.float().mean().item() if isinstance(loss, Tensor) else math.nan
        return ForwardPass(labels, value, logits, trace)

    def forward_synthetic(self, labels: Tensor) -> ForwardPass:
        """Run the model with synthetic labels. Raise Inconclusive if it fails or its loss is not finite."""
        try:
            forward_pass = self.forward(labels)
        except Exception as error:
            raise Inconclusive from error
        if not math.isfinite(forward_pass.loss):
            raise Inconclusive
        return forward_pass

    def candidates(self) -> list[Pairing]:
        """Return the possible alignments of output positions with labels, given the tensors' shapes.

        They vary in the shift, the skipped labels, the side on which extra positions lie, and the class axis.
        Of several that are equivalent for these shapes, only the first is listed.
        """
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
        """Return the label values that the loss may ignore, the likeliest first.

        They are each cross-entropy's `ignore_index`, the numbers that the model compared the labels with, and
        the negative labels in the batch.
        """
        trace, labels = self.first_pass.trace, self.first_pass.labels
        values = [call.ignore_index for call in trace.cross_entropies]
        values += trace.compared_values + labels[labels < 0].unique().tolist()
        return list(dict.fromkeys(values))

    def usable_classes(self) -> Tensor:
        """Return the class indices for synthetic labels, without any that the loss may ignore.

        Raise Inconclusive if there are none.
        """
        labels, logits = self.first_pass.labels, self.first_pass.logits
        candidates = self.candidates() if self.is_sequence else []
        class_count = min((logits.shape[pairing.class_axis] for pairing in candidates), default=2)
        classes = torch.arange(class_count)
        classes = classes[~torch.isin(classes, torch.tensor(self.special_values(), dtype=torch.long))]
        if not len(classes):
            raise Inconclusive
        return classes.to(labels.device)

    def random_labels(self, copies: int = 1) -> Tensor:
        """Return reproducible random labels for `copies` copies of the batch, with no ignored values."""
        labels, classes = self.first_pass.labels, self.usable_classes()
        shape = (copies * len(labels), *labels.shape[1:])
        choices = torch.randint(len(classes), shape, generator=torch.Generator().manual_seed(0))
        return classes[choices.to(labels.device)].to(labels.dtype)

    def use_by_cross_entropy(self) -> LabelUse | None:
        """Infer how the loss uses the labels from its traced calls of torch's cross-entropy.

        Exactly one alignment of outputs with labels must reproduce a call. If the batch's own labels leave
        that ambiguous, random labels are tried. Return None if there is no call, or still no unique
        alignment.
        """
        if not self.first_pass.trace.cross_entropies:
            return None
        matches = self.matching_calls(self.first_pass)
        try:
            if len(matches) != 1:
                matches = self.matching_calls(self.forward_synthetic(self.random_labels()))
        except Inconclusive:
            return None
        if len(matches) != 1:
            return None
        ((pairing, call),) = matches.items()
        use = LabelUse(pairing=pairing if self.is_sequence or pairing.shift else None)
        if call.is_mean:
            return replace(
                use,
                loss_over="labels",
                ignored_values=self.ignored_label_values(call),
                class_weights=None if call.class_weights is None else self.first_pass.trace.class_weights,
            )
        return self.with_averaging(replace(use, ignored_values=(call.ignore_index,)))

    def matching_calls(self, forward_pass: ForwardPass) -> dict[Pairing, CrossEntropyCall]:
        """Map each candidate alignment that reproduces a traced cross-entropy call to the first such call."""
        matches: dict[Pairing, CrossEntropyCall] = {}
        for pairing, call in product(self.candidates(), with_merged_call(forward_pass.trace.cross_entropies)):
            if pairing not in matches and self.explains(pairing, call, forward_pass):
                matches[pairing] = call
        return matches

    def explains(self, pairing: Pairing, call: CrossEntropyCall, forward_pass: ForwardPass) -> bool:
        """Return whether aligning logits and labels by `pairing` reproduces a traced cross-entropy call.

        The targets must be equal, and for sequences the per-token losses too. The model may have flattened
        its labels batch-first or time-first, so both orders are tried.
        """
        labels = forward_pass.labels
        targets = labels[:, pairing.skipped :] if pairing.skipped else labels
        flatteners: list[Callable[[Tensor], Tensor]] = [torch.flatten]
        if labels.ndim == 2:
            flatteners.append(lambda matrix: matrix.T.flatten())
        for flatten in flatteners:
            is_target = flatten(targets) != call.ignore_index
            if not torch.equal(flatten(targets)[is_target].long(), call.targets.long().to(labels.device)):
                continue
            if not self.is_sequence:
                return True
            losses = flatten(paired_losses(pairing, forward_pass))[is_target]
            if torch.allclose(losses, call.losses.to(labels.device), rtol=1e-6, atol=1e-5):
                return True
        return False

    def ignored_label_values(self, call: CrossEntropyCall) -> tuple[int, ...]:
        """Return the label values that the loss ignores, starting with the call's `ignore_index`.

        A model may also mask labels itself, as in `labels != pad_id`. So each value that it compared the
        labels with is tried as every label, and counts as ignored if a cross-entropy then gets no targets.
        """
        values = [call.ignore_index]
        for value in self.first_pass.trace.compared_values:
            if value == call.ignore_index:
                continue
            try:
                trace = self.forward(torch.full_like(self.first_pass.labels, value)).trace
            except Exception:  # The model rejects this value, so no real batch can contain it.
                continue
            if not all(len(later_call.targets) for later_call in trace.cross_entropies):
                values.append(value)
        return tuple(values)

    def use_by_relabelling(self) -> LabelUse:
        """Infer how a sequence loss uses its labels, from how it responds to changed labels.

        This is the fallback for losses whose calls of torch's cross-entropy, if any, give no answer.
        """
        for find_pairing in (self.pairing_by_relabelling, self.pairing_by_selected_losses):
            with suppress(Inconclusive):
                return self.with_averaging(LabelUse(pairing=find_pairing()))
        return LabelUse(is_pairing_known=False)

    def pairing_by_selected_losses(self) -> Pairing:
        """Find how outputs align with labels, by matching per-label losses with the model's cross-entropy.

        An alignment fits if its per-label losses include all those of a traced cross-entropy call. This works
        even for a loss that masks most of its labels with another tensor of the batch. Raise Inconclusive
        unless exactly one candidate fits.
        """
        forward_pass = self.forward_synthetic(self.random_labels())
        calls = [call for call in forward_pass.trace.cross_entropies if len(call.losses)]
        pairings = []
        for pairing in self.candidates():
            losses = paired_losses(pairing, forward_pass)
            if any(torch.isin(call.losses.to(losses.device), losses).all() for call in calls):
                pairings.append(pairing)
        if len(pairings) != 1:
            raise Inconclusive
        return pairings[0]

    def pairing_by_relabelling(self) -> Pairing:
        """Return the alignment of outputs with labels whose cross-entropy best tracks the model's loss.

        For each candidate alignment, the model is run with the labels that are likeliest under it, and with
        the least likely. That separates the candidates clearly even in an untrained model, and a loss term
        that does not depend on the labels has no effect. Raise Inconclusive if no candidate clearly wins.
        """
        candidates = self.candidates()
        # Whether the first labels are skipped makes too little difference here, so it is tried afterwards.
        pairings = [pairing for pairing in candidates if pairing.skipped == pairing.shift]
        pairings = list({self.alignment_of(pairing): pairing for pairing in pairings}.values())
        base = self.forward_synthetic(self.random_labels())
        losses: list[float] = []
        cross_entropies: dict[Pairing, list[float]] = {pairing: [] for pairing in pairings}
        for forward_pass in self.relabelled_passes(base, pairings):
            losses.append(forward_pass.loss)
            for pairing in pairings:
                cross_entropies[pairing].append(paired_losses(pairing, forward_pass).mean().item())
        best = best_correlated_pairing(losses, cross_entropies)
        same_alignment = [
            pairing for pairing in candidates if self.alignment_of(pairing) == self.alignment_of(best)
        ]
        unskipped = [pairing for pairing in same_alignment if not pairing.skipped]
        if best.skipped and unskipped and self.uses_first_label(base):
            return unskipped[0]
        return best

    def alignment_of(self, pairing: Pairing) -> tuple[int, int]:
        """Return `(class axis, offset)`, where output position `i + offset` predicts label `i`.

        Pairings with the same result compare the same logits with each label, and can differ only in how many
        labels they skip.
        """
        positions = pairing.positions_of(self.first_pass.logits)
        return pairing.class_axis, pairing.offset(positions, self.first_pass.labels.shape[1])

    def relabelled_passes(self, base: ForwardPass, pairings: list[Pairing]) -> Iterator[ForwardPass]:
        """Yield the forward pass `base`, and then two more for each candidate alignment in `pairings`.

        One has the labels that are likeliest under that alignment, and the other has the least likely. The
        model's loss differs most between the two if the alignment is the true one.
        """
        yield base
        for pairing in pairings:
            for targets in self.extreme_targets(pairing, base):
                labels = base.labels.clone()
                labels[:, pairing.skipped :] = targets
                yield self.forward_synthetic(labels)

    def extreme_targets(self, pairing: Pairing, forward_pass: ForwardPass) -> tuple[Tensor, Tensor]:
        """Return the argmax and the argmin class of the logits that `pairing` aligns with each label.

        As labels, they give the lowest and the highest cross-entropy. Both have the shape (batch, labels that
        are not skipped), and use only classes that the loss does not ignore.
        """
        classes = self.usable_classes()
        logits = paired_logits(pairing, forward_pass).to(classes.device)[..., classes]
        return classes[logits.argmax(-1)], classes[logits.argmin(-1)]

    def contrasting_labels(self, pairing: Pairing | None, row: int) -> tuple[Tensor, Tensor, bool]:
        """Return two sets of labels for the sample at `row`, whose losses differ as much as possible.

        The first has the likeliest classes and the second the least likely, and both have a batch axis of
        size 1. The third item is True if the logits favour no class. In that case, or if the logits cannot be
        aligned with the labels, the last and the first class are used instead.
        """
        labels, logits = self.first_pass.labels[row : row + 1], self.first_pass.logits
        scores = None  # It has the classes on its last axis.
        if self.is_sequence and pairing and pairing.fits(pairing.positions_of(logits), labels.shape[1]):
            scores = paired_logits(pairing, self.first_pass)[row]
        elif self.has_classes_on_axis_1():
            scores = logits[row].reshape(logits.shape[1], -1).float().mean(1)[None]
        classes = torch.arange(2 if scores is None else scores.shape[-1], device=labels.device)
        weights = self.first_pass.trace.class_weights
        is_usable = ~torch.isin(classes, classes.new_tensor(self.special_values()))
        if weights is not None and len(weights) >= len(classes):
            is_usable &= weights[: len(classes)].to(labels.device) > 0
        if is_usable.sum() > 1:
            classes = classes[is_usable]
        likeliest, least_likely = (labels.new_full(labels.shape, int(label)) for label in classes[[-1, 0]])
        if scores is None:
            return likeliest, least_likely, isinstance(logits, Tensor) and not logits.any()
        scores = scores.to(labels.device)[..., classes]
        if torch.equal(scores.amax(-1), scores.amin(-1)):
            return likeliest, least_likely, True
        # A single row of scores applies to every label. Several rows belong to the last labels, since a loss
        # that shifts has no scores for the first ones.
        start = -len(scores) if len(scores) > 1 else 0
        likeliest.view(-1)[start:] = classes[scores.argmax(-1)]
        least_likely.view(-1)[start:] = classes[scores.argmin(-1)]
        return likeliest, least_likely, False

    def has_classes_on_axis_1(self) -> bool:
        """Return whether the logits are a classifier's, or have the shape (batch, classes, height, width)."""
        labels, logits = self.first_pass.labels, self.first_pass.logits
        if not isinstance(logits, Tensor) or (labels.ndim, logits.ndim) not in ((1, 2), (3, 4)):
            return False
        is_channels_last = labels.ndim == 3 and logits.shape[:3] == labels.shape
        return len(logits) == len(labels) and logits.shape[1] > 1 and not is_channels_last

    def uses_first_label(self, base: ForwardPass) -> bool:
        """Return whether changing the first label of each sequence changes the loss of the pass `base`.

        A model that shifts its labels usually skips the first, unless a prefix such as virtual tokens
        predicts it.
        """
        classes, labels = self.usable_classes(), base.labels.clone()
        labels[:, 0] = torch.where(labels[:, 0] == classes[0], classes[-1], classes[0])
        return self.forward_synthetic(labels).loss != base.loss

    def with_averaging(self, use: LabelUse) -> LabelUse:
        """Return `use` with `loss_over` and `ignored_values` filled in, by probing with masked labels.

        `use` is returned unchanged if the labels are not a sequence, or if the probe is inconclusive.
        """
        if not (self.is_sequence and use.pairing):
            return use
        try:
            loss_over, ignored_values = self.averaging_by_masking(use.pairing)
        except Inconclusive:
            return use
        return replace(use, loss_over=loss_over, ignored_values=ignored_values or use.ignored_values)

    def averaging_by_masking(self, pairing: Pairing) -> tuple[LossOver | None, tuple[int, ...]]:
        """Return what the loss is a mean over, or None if unknown, and the label values that it ignores.

        Masking some labels raises the weight of each remaining label in a mean. This measures that gain for
        the last labels of the first sequence. In a mean over labels, the gain depends on how many labels are
        masked in the whole batch. In a mean over samples, it depends only on how many are masked in that
        sequence. A value counts as ignored if masking with it gives one of those two gains.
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
            # Each label's weight is about 1 / rows or more, so the loss sums within each sequence.
            return "samples", ()
        return loss_over, tuple(ignored_values)

    def values_to_mask_with(self) -> list[int]:
        """Return the candidates for the loss's ignored label value that are safe to try as labels."""
        values = self.special_values()
        if self.declared.ignore_index is not None:
            return [self.declared.ignore_index]
        # On a GPU, an out-of-range index triggers a device-side assert, from which the process cannot
        # recover.
        if NO_TARGET not in values and self.first_pass.labels.is_cpu:
            values.append(NO_TARGET)
        return values

    def weight_of_last_labels(self, pairing: Pairing, labels: Tensor, count: int) -> float:
        """Return the weight that each of the first sequence's last `count` labels has in the model's loss.

        The model is run with those labels set to their likeliest classes, and to their least likely. The
        weight is the change in its loss, divided by the change in their summed cross-entropy. In a mean over
        n labels it is 1 / n. Raise Inconclusive if either does not change.
        """
        losses, cross_entropies = [], []
        for targets in self.extreme_targets(pairing, self.forward_synthetic(labels)):
            changed_labels = labels.clone()
            changed_labels[0, -count:] = targets[0, -count:]
            forward_pass = self.forward_synthetic(changed_labels)
            losses.append(forward_pass.loss)
            cross_entropies.append(paired_losses(pairing, forward_pass)[0, -count:].sum().item())
        if losses[0] == losses[1] or cross_entropies[0] == cross_entropies[1]:
            raise Inconclusive
        return (losses[1] - losses[0]) / (cross_entropies[1] - cross_entropies[0])


def with_merged_call(calls: list[CrossEntropyCall]) -> list[CrossEntropyCall]:
    """Return the cross-entropy calls, plus their concatenation as one more call if there are several.

    A model may compute its loss in chunks, and then only the concatenation covers all the labels.
    """
    if len(calls) < 2:
        return calls
    device = calls[0].targets.device
    targets = torch.cat([call.targets.to(device) for call in calls])
    losses = torch.cat([call.losses.to(device) for call in calls])
    return [*calls, CrossEntropyCall(targets, losses, calls[0].ignore_index, is_mean=False)]


def paired_logits(pairing: Pairing, forward_pass: ForwardPass) -> Tensor:
    """Return the logits that `pairing` aligns with the labels, of shape (batch, labels, classes)."""
    logits = pairing.paired_output(forward_pass.logits, forward_pass.labels.shape[1])
    return logits.movedim(pairing.class_axis, -1)


def paired_losses(pairing: Pairing, forward_pass: ForwardPass) -> Tensor:
    """Return each label's cross-entropy with the logits that `pairing` aligns it with.

    The shape is (batch, labels), without the labels that the pairing skips at the start of each sequence.
    """
    return token_losses(paired_logits(pairing, forward_pass), forward_pass.labels[:, pairing.skipped :])


def best_correlated_pairing(losses: list[float], cross_entropies: dict[Pairing, list[float]]) -> Pairing:
    """Return the alignment whose cross-entropy correlates closely with the model's loss.

    `losses` has the model's loss in each of several forward passes, and `cross_entropies` has each candidate
    alignment's cross-entropy in the same passes. Raise Inconclusive unless the best candidate leaves little
    of the variance unexplained, and the runner-up leaves at least four times as much.
    """
    unexplained = {}
    for pairing, values in cross_entropies.items():
        correlation = torch.tensor([losses, values], dtype=torch.float64).corrcoef()[0, 1].item()
        unexplained[pairing] = 1 - correlation**2 if correlation > 0 else 1
    ranking = sorted(unexplained, key=lambda pairing: unexplained[pairing])
    if not ranking or unexplained[ranking[0]] > MAX_UNEXPLAINED_VARIANCE:
        raise Inconclusive
    rounding = 1e-5
    if len(ranking) > 1 and unexplained[ranking[1]] < 4 * unexplained[ranking[0]] + rounding:
        raise Inconclusive
    return ranking[0]
