"""An experiment's validation images with their labels, on which any detector can be scored."""

from collections.abc import Callable

import numpy as np

from concern.errors import InputError, naming
from concern.roles import Sample
from data.combined import DatasetView
from data.detection.formats.regions import IGNORED_TEXT
from data.detection.sample import polys_of
from experiment.config import ExperimentConfig
from experiment.inference.loading import choose_loaders
from experiment.run.console import progress_bar
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.transcripts import (
    Scores,
    TextRules,
    Transcript,
    score_end_to_end,
    score_outlines,
)

Finder = Callable[[np.ndarray, str], list[Region]]  # from a BGR image and its file's name


class LabelledImages:
    """The dataset of a loader, before its processes. By default it is the first that `eval` scores."""

    def __init__(self, config: ExperimentConfig, name: str | None = None) -> None:
        if not (section := choose_loaders(config, name, needed=name is not None)):
            raise InputError(f"{config.title} has no labelled images to score; add `validation.data_loaders`")
        self.name, loader = next(iter(section.arguments["data_loaders"].items()))
        self.dataset = config.construction.build(loader.arguments.get("dataset"))
        if not (hasattr(self.dataset, "__len__") and len(self.dataset)):
            raise InputError(f"the loader `{self.name}` has no `dataset` of labelled images")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        dataset = self.dataset
        while isinstance(dataset, DatasetView):
            dataset, index = dataset.locate(index)
        sample = dataset.load(index) if hasattr(dataset, "load") else None
        if not (isinstance(sample, dict) and {"image", "lines"} <= sample.keys()):
            raise InputError(
                f"the dataset of `{self.name}` must have a `load(index)` that returns `image` and `lines`, "
                "as ImageDataset's does"
            )
        return {"filename": "", **sample}

    def score(self, find: Finder, label: str = "", rules: TextRules | None = None) -> Scores:
        """With `rules`, the texts are compared too."""
        wanted, given = [], []
        with progress_bar(len(self), label, "image") as bar:
            for index in range(len(self)):
                sample = self[index]
                with naming(sample["filename"]):
                    found = find(sample["image"], sample["filename"])
                truths = polys_of(sample)
                texts = [IGNORED_TEXT if one["ignore"] else one["text"] for one in truths]
                wanted.append(Transcript([one["points"] for one in truths], texts))
                given.append(Transcript([one.points for one in found], [one.text or "" for one in found]))
                bar.update()
        scores = score_end_to_end(wanted, given, rules) if rules else score_outlines(wanted, given)
        return {**scores, "images": len(self)}
