"""The Python API, for notebooks and tests."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from experiment.recipe import Recipe
from experiment.workflows.evaluate import evaluate
from experiment.workflows.result import Result
from experiment.workflows.train import train


class LoadedExperiment:
    """An experiment that has passed the check. Each call builds its components afresh."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @property
    def config(self) -> dict[str, Any]:
        """The resolved experiment, as its run's config.yaml would hold it."""
        return yaml.safe_load(self._recipe.yaml())

    def train(self) -> Result:
        return train(self._recipe)

    def evaluate(
        self,
        *,
        data: str | None = None,
        result_dir: str | os.PathLike[str] | None = None,
        visualize: bool = False,
    ) -> Result:
        """Score a checkpoint as `labrig eval` does. Files are written only with a `result_dir`."""
        if visualize and result_dir is None:
            raise ValueError("visualize=True needs a result_dir for the pictures")
        return evaluate(self._recipe, data, Path(result_dir).absolute() if result_dir else None, visualize)


def load(file: str | os.PathLike[str], overrides: Mapping[str, Any] | Sequence[str] = ()) -> LoadedExperiment:
    """Read and check an experiment, or raise an InputError with all its mistakes.

    `overrides` is `{"train.epochs": 5}` or `["train.epochs=5"]`.
    """
    return LoadedExperiment(Recipe(os.fspath(file), [overrides] if isinstance(overrides, str) else overrides))
