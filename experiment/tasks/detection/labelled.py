"""An experiment's validation images with their labels, on which any detector can be scored."""

from collections.abc import Callable
from typing import Any

import numpy as np

from concern.errors import InputError, naming_file_in_errors
from concern.roles import Sample
from data.combined import locate_innermost
from data.dataset import load_unprocessed
from data.detection.formats.regions import IGNORED_TEXT
from data.detection.sample import polys_of
from experiment.config import ExperimentConfig
from experiment.inference.loading import choose_loaders
from experiment.run.console import progress_bar
from experiment.tasks.detection.detector import Region
from experiment.tasks.detection.scoring import Transcript

FindRegions = Callable[[np.ndarray, str], list[Region]]  # It takes a BGR image and the name of its file.


class LabelledImages:
    """The raw images and labels of a loader's dataset, before any preprocessing.

    The loader is the one called `name`, or else the first under `evaluation` or `validation`.
    """

    def __init__(self, config: ExperimentConfig, name: str | None = None) -> None:
        """Build the dataset of the loader called `name`, or else of the first loader that is scored."""
        if not (section := choose_loaders(config, name, needed=name is not None)):
            raise InputError(f"{config.title} has no labelled images to score; add `validation.data_loaders`")
        self.name, loader = next(iter(section.arguments["data_loaders"].items()))
        self.dataset = config.construction.build(loader.arguments.get("dataset"))
        if not (hasattr(self.dataset, "__len__") and len(self.dataset)):
            raise InputError(f"the loader `{self.name}` has no `dataset` of labelled images")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        """Return a sample with an 8-bit BGR `image`, its labelled `lines` and a `filename`.

        A built-in dataset provides the raw sample through `load(index)`. A user's dataset is indexed first,
        and its `load(index)` is used only if that sample is already preprocessed.
        """
        dataset, index = locate_innermost(self.dataset, index)
        sample = load_unprocessed(dataset, index, is_unprocessed)
        if not (isinstance(sample, dict) and {"image", "lines"} <= sample.keys()):
            raise InputError(
                f"the dataset of `{self.name}` must have a `load(index)` that returns `image` and `lines`, "
                "as ImageDataset's does"
            )
        return {"filename": "", **sample}

    def transcribe(self, find: FindRegions, label: str = "") -> tuple[list[Transcript], list[Transcript]]:
        """Run the detection function `find` on every image, and return `(ground truth, detections)`.

        Both lists have one Transcript (outlines and texts) per image. `label` is the progress bar's caption.
        """
        truths, results = [], []
        with progress_bar(len(self), label, "image") as bar:
            for index in range(len(self)):
                sample = self[index]
                with naming_file_in_errors(sample["filename"]):
                    regions = find(sample["image"], sample["filename"])
                polygons = polys_of(sample)
                texts = [IGNORED_TEXT if polygon["ignore"] else polygon["text"] for polygon in polygons]
                truths.append(Transcript([polygon["points"] for polygon in polygons], texts))
                results.append(
                    Transcript(
                        [region.points for region in regions], [region.text or "" for region in regions]
                    )
                )
                bar.update()
        return truths, results


def is_unprocessed(sample: Any) -> bool:
    """Return whether a detection sample is still raw, with an 8-bit `image` and `lines` but no `polys`."""
    if not isinstance(sample, dict) or "lines" not in sample or "polys" in sample:
        return False
    image = sample.get("image")
    return isinstance(image, np.ndarray) and image.dtype == np.uint8
