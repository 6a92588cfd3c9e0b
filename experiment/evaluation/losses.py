"""Combining the losses of a loader's batches into those of the whole loader."""

from typing import Any

from concern.meters import RunningMeans
from experiment.evaluation.outputs import BatchResult
from experiment.model.forward import LossCount
from structure.batch_counts import Count, Sum


class LoaderLosses:
    """The loss, its terms and the model's metrics for each batch of one pass over a loader."""

    def __init__(self) -> None:
        self.batches: list[tuple[dict[str, Any], float, int]] = []  # Each is (values, count, samples).

    def add(self, result: BatchResult) -> None:
        self.batches.append((result.losses, result.loss_count, len(result.samples)))

    def take(self, count: LossCount | Sum | None) -> dict[str, float]:
        """Return the loss and the other values, by name, as one batch of the whole loader would give them.

        `count` says what the loss is a mean over, as in `LossWeighting.count`.
        """
        # An observed count that is the same for every sample is left out, since it would only add rounding.
        counts_per_sample = {items / samples for _, items, samples in self.batches if samples}
        is_by_samples = isinstance(count, Count) and len(counts_per_sample) == 1
        means = RunningMeans()
        for values, items, samples in self.batches:
            for name, value in values.items():
                means.add(name, value, samples if is_by_samples else items)
        scores = means.take()
        if isinstance(count, Sum) and len(self.batches) > 1:
            for name in scores.keys() & set(count.names):
                scores[name] = sum(float(values.get(name, 0)) for values, _, _ in self.batches)
        return scores
