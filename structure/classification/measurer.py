"""The accuracy of a classifier, and its scores for each class."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy


@dataclass
class ClassPredictions:
    """The true class, the predicted class and the cross-entropy of each sample in a batch or a set."""

    classes: list[str] | tuple[str, ...]  # These are the names of all classes.
    truths: np.ndarray
    predictions: np.ndarray
    losses: np.ndarray

    @classmethod
    def concatenate(cls, parts: list["ClassPredictions"]) -> "ClassPredictions":
        """Return the predictions of several batches as one."""
        return cls(
            parts[0].classes,
            np.concatenate([part.truths for part in parts]),
            np.concatenate([part.predictions for part in parts]),
            np.concatenate([part.losses for part in parts]),
        )

    def scores_by_class(self) -> dict[str, np.ndarray]:
        """Return `precision`, `recall`, `f1` and the number of `samples`, as arrays over the classes."""
        class_count = len(self.classes)
        hits = np.bincount(self.truths[self.truths == self.predictions], minlength=class_count)
        truths = np.bincount(self.truths, minlength=class_count)
        predictions = np.bincount(self.predictions, minlength=class_count)
        return {
            "precision": hits / predictions.clip(1),
            "recall": hits / truths.clip(1),
            "f1": 2 * hits / (truths + predictions).clip(1),
            "samples": truths,
        }


class ClassifierMeasurer:
    """Score a classifier by accuracy, the mean F1 of the classes that have samples, and cross-entropy.

    It takes logits, with batches that have `label` or are `(input, target)` pairs.
    """

    main_metric = "accuracy"
    higher_is_better: ClassVar = {"accuracy": True, "macro_f1": True, "loss": False}
    breakdown_title = "by class"

    def validate_measure(self, batch: Any, output: Tensor) -> ClassPredictions:
        """Return the true class, the predicted class and the loss of each sample, from a batch's logits.

        If the batch has no `classes`, the class indices serve as names.
        """
        if isinstance(batch, dict):
            labels, names = batch["label"], batch.get("classes")
        else:
            labels, names = batch[1], None
        losses = cross_entropy(output.float(), labels, reduction="none")
        arrays = (tensor.cpu().numpy() for tensor in (labels, output.argmax(1), losses))
        return ClassPredictions(names or [str(number) for number in range(output.shape[1])], *arrays)

    def gather_measure(self, raws: list[ClassPredictions], logger: logging.Logger) -> dict[str, float]:
        """Return `accuracy`, `macro_f1` and `loss` over all samples."""
        results = ClassPredictions.concatenate(raws)
        class_scores = results.scores_by_class()
        return {
            "accuracy": float(np.mean(results.truths == results.predictions)),
            "macro_f1": class_scores["f1"][class_scores["samples"] > 0].mean(),
            "loss": results.losses.mean(dtype=np.float64),
        }

    def breakdown(self, raws: list[ClassPredictions]) -> dict[str, dict[str, float]]:
        """Return each class's precision, recall, F1 and number of samples, by its name."""
        scores = ClassPredictions.concatenate(raws).scores_by_class()
        return {
            name: {key: values[number] for key, values in scores.items()}
            for number, name in enumerate(raws[0].classes)
        }

    def sample_errors(self, raw: ClassPredictions) -> np.ndarray:
        """Return each sample's loss if it is misclassified, and otherwise 0, to rank the worst mistakes."""
        return raw.losses * (raw.truths != raw.predictions)
