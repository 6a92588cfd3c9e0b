"""The task of image classification. `--help` imports this file, so it imports torch only inside methods."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from concern.roles import Process
from experiment.task import InputResult, Task, TrainedModel


@dataclass
class ImageClassification(Task):
    """Gives the class of each image file, for a model that predicts a logit for each class.

    Args:
        processes: The transforms for an 8-bit BGR image; by default the validation dataset's.
        classes: The name of each class, in the logits' order; by default the training dataset's.
    """

    processes: Sequence[Process] | None = None
    classes: Sequence[str] | None = None

    title = "image classifiers"
    input_name = "images"

    def predict(self, trained: TrainedModel, inputs: list[str], flags: Namespace) -> Iterator[InputResult]:
        from experiment.tasks.classification.predicting import classify_inputs

        return classify_inputs(trained, inputs, self.processes, self.classes)  # type: ignore[arg-type]

    def export_metadata(self, trained: TrainedModel, flags: Namespace) -> dict[str, Any]:
        from experiment.tasks.classification.preparing import export_facts

        return export_facts(trained, self.processes, self.classes)  # type: ignore[arg-type]
