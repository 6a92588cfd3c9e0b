"""Accuracy, and scores for each class."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy


@dataclass
class Verdicts:
    """The true class, the predicted class and the cross-entropy of each of some samples."""

    classes: list[str] | tuple[str, ...]  # the names
    truths: np.ndarray
    guesses: np.ndarray
    losses: np.ndarray

    @classmethod
    def joined(cls, parts: list["Verdicts"]) -> "Verdicts":
        """Return the verdicts of several batches as one."""
        arrays = zip(*((part.truths, part.guesses, part.losses) for part in parts), strict=True)
        return cls(parts[0].classes, *map(np.concatenate, arrays))

    def by_class(self) -> dict[str, np.ndarray]:
        """Return `precision`, `recall`, `f1` and the number of `samples`, as arrays over the classes."""
        class_count = len(self.classes)
        hits = np.bincount(self.truths[self.truths == self.guesses], minlength=class_count)
        truths = np.bincount(self.truths, minlength=class_count)
        guesses = np.bincount(self.guesses, minlength=class_count)
        return {
            "precision": hits / guesses.clip(1),
            "recall": hits / truths.clip(1),
            "f1": 2 * hits / (truths + guesses).clip(1),
            "samples": truths,
        }


class ClassifierMeasurer:
    """Score a classifier by accuracy, the mean F1 of the classes that have samples, and cross-entropy.

    It takes logits, with batches that have `label` or are `(input, target)` pairs.
    """

    main_metric = "accuracy"
    higher_is_better: ClassVar = {"accuracy": True, "macro_f1": True, "loss": False}
    breakdown_title = "by class"

    def validate_measure(self, batch: Any, output: Tensor) -> Verdicts:
        """Return the verdicts on one batch. Classes that the batch does not name go by their numbers."""
        if isinstance(batch, dict):
            labels, names = batch["label"], batch.get("classes")
        else:
            labels, names = batch[1], None
        losses = cross_entropy(output.float(), labels, reduction="none")
        arrays = (tensor.cpu().numpy() for tensor in (labels, output.argmax(1), losses))
        return Verdicts(names or [str(number) for number in range(output.shape[1])], *arrays)

    def gather_measure(self, raws: list[Verdicts], logger: logging.Logger) -> dict[str, float]:
        """Return `accuracy`, `macro_f1` and `loss` over all samples."""
        verdicts = Verdicts.joined(raws)
        class_scores = verdicts.by_class()
        return {
            "accuracy": float(np.mean(verdicts.truths == verdicts.guesses)),
            "macro_f1": class_scores["f1"][class_scores["samples"] > 0].mean(),
            "loss": verdicts.losses.mean(dtype=np.float64),
        }

    def breakdown(self, raws: list[Verdicts]) -> dict[str, dict[str, float]]:
        """Return each class's precision, recall, F1 and number of samples, by its name."""
        scores = Verdicts.joined(raws).by_class()
        return {
            name: {key: values[number] for key, values in scores.items()}
            for number, name in enumerate(raws[0].classes)
        }

    def sample_errors(self, raw: Verdicts) -> np.ndarray:
        """Return the loss of each sample that is classified wrongly, and 0 for the others."""
        return raw.losses * (raw.truths != raw.guesses)
