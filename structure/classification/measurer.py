"""Accuracy, and scores for each class."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy


@dataclass
class Verdicts:
    """For some samples."""

    classes: list[str] | tuple[str, ...]
    truths: np.ndarray
    guesses: np.ndarray
    losses: np.ndarray

    @classmethod
    def joined(cls, parts: list["Verdicts"]) -> "Verdicts":
        arrays = zip(*((one.truths, one.guesses, one.losses) for one in parts), strict=True)
        return cls(parts[0].classes, *map(np.concatenate, arrays))

    def by_class(self) -> dict[str, np.ndarray]:
        right, truths, guesses = (
            np.bincount(one, minlength=len(self.classes))
            for one in (self.truths[self.truths == self.guesses], self.truths, self.guesses)
        )
        return {
            "precision": right / guesses.clip(1),
            "recall": right / truths.clip(1),
            "f1": 2 * right / (truths + guesses).clip(1),
            "samples": truths,
        }


class ClassifierMeasurer:
    """Accuracy, the mean F1 of the classes that have samples, and the cross-entropy.

    It takes logits, with batches that have `label` or are `(input, target)` pairs.
    """

    main_metric = "accuracy"
    breakdown_title = "by class"

    def validate_measure(self, batch: Any, output: Tensor) -> Verdicts:
        labels, names = (
            (batch["label"], batch.get("classes")) if isinstance(batch, dict) else (batch[1], None)
        )
        losses = cross_entropy(output.float(), labels, reduction="none")
        arrays = (one.cpu().numpy() for one in (labels, output.argmax(1), losses))
        return Verdicts(names or [str(number) for number in range(output.shape[1])], *arrays)

    def gather_measure(self, raws: list[Verdicts], logger: logging.Logger) -> dict[str, float]:
        verdicts = Verdicts.joined(raws)
        classes = verdicts.by_class()
        return {
            "accuracy": float(np.mean(verdicts.truths == verdicts.guesses)),
            "macro_f1": classes["f1"][classes["samples"] > 0].mean(),
            "loss": verdicts.losses.mean(dtype=np.float64),
        }

    def breakdown(self, raws: list[Verdicts]) -> dict[str, dict[str, float]]:
        scores = Verdicts.joined(raws).by_class()
        return {
            name: {key: values[number] for key, values in scores.items()}
            for number, name in enumerate(raws[0].classes)
        }

    def sample_errors(self, raw: Verdicts) -> np.ndarray:
        """The loss of each mistake."""
        return raw.losses * (raw.truths != raw.guesses)
