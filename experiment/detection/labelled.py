"""An experiment's validation images with their labels, on which any detector can be scored."""

from collections.abc import Callable

import numpy as np

from concern.errors import InputError, naming
from concern.roles import Sample
from data.combined import DatasetView
from data.detection.sample import polys_of
from experiment.detection.detector import Region
from experiment.inference.loading import choose_loaders
from experiment.recipe import Recipe
from experiment.run.console import progress_bar
from structure.detection.icdar import match
from structure.detection.measurer import counts_of, rates

Finder = Callable[[np.ndarray, str], list[Region]]  # from a BGR image and its file's name


class LabelledImages:
    """The dataset of a loader, before its processes. By default it is the first that `eval` scores."""

    def __init__(self, recipe: Recipe, name: str | None = None) -> None:
        if not (section := choose_loaders(recipe, name, needed=name is not None)):
            raise InputError(f"{recipe.title} has no labelled images to score; add `validation.data_loaders`")
        self.name, loader = next(iter(section.arguments["data_loaders"].items()))
        self.dataset = recipe.construction.build(loader.arguments.get("dataset"))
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

    def score(self, find: Finder, label: str = "") -> dict[str, float]:
        matchings = []
        with progress_bar(len(self), label, "image") as bar:
            for index in range(len(self)):
                sample = self[index]
                with naming(sample["filename"]):
                    found = [one.points for one in find(sample["image"], sample["filename"])]
                truths = polys_of(sample)
                ignored = np.array([one["ignore"] for one in truths], dtype=bool)
                matchings.append(match([one["points"] for one in truths], ignored, found))
                bar.update()
        counts = counts_of(matchings)
        return {**rates(counts), **counts, "images": len(self)}
