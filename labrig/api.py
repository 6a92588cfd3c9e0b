"""The Python API, for notebooks and tests."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from experiment.config import ExperimentConfig
from experiment.inference.loading import find_model, load_trained
from experiment.workflows.evaluate import evaluate
from experiment.workflows.result import Result
from experiment.workflows.train import train

FileOrDict = str | os.PathLike[str] | Mapping[str, Any]


class LoadedExperiment:
    """An experiment that has passed the check. Each call builds afresh what did not come ready-made."""

    def __init__(self, config: ExperimentConfig) -> None:
        self._config = config

    @property
    def config(self) -> dict[str, Any]:
        """The resolved experiment, as its run's config.yaml would hold it."""
        return yaml.safe_load(self._config.yaml())

    def train(self) -> Result:
        """Train the experiment, or resume its run, as `labrig train` does."""
        return train(self._config)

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
        return evaluate(self._config, data, Path(result_dir).absolute() if result_dir else None, visualize)


def load(
    file: FileOrDict | Sequence[FileOrDict], overrides: Mapping[str, Any] | Sequence[str] = ()
) -> LoadedExperiment:
    """Read and check an experiment, or raise an InputError with all its mistakes.

    Args:
        file: An experiment file, a run folder, a recipe's name, or a dict with the keys of a file. In a
            dict, any component may be a class or a ready-made object. In a list of these, each is laid over
            those before it.
        overrides: `{"train.epochs": 5}` or `["train.epochs=5"]`.
    """
    return LoadedExperiment(
        ExperimentConfig(as_layers(file), [overrides] if isinstance(overrides, str) else overrides)
    )


def as_layers(source: FileOrDict | Sequence[FileOrDict]) -> list[str | Mapping[str, Any]]:
    """Return one file or dict, or several, as a list in which each file is its path as text."""
    layers = [source] if isinstance(source, str | os.PathLike | Mapping) else source
    return [layer if isinstance(layer, Mapping) else os.fspath(layer) for layer in layers]


def load_model(
    path: str | os.PathLike[str],
    experiment: FileOrDict | Sequence[FileOrDict] | None = None,
    device: str | torch.device = "cpu",
) -> torch.nn.Module:
    """Return your own module with its trained weights, in eval mode.

    Args:
        path: A run folder, for the checkpoint that `labrig eval` would score, or a checkpoint.
        experiment: What builds the model, as for `load`; by default the run's config.yaml.
    """
    source = None if experiment is None else as_layers(experiment)
    return load_trained(*find_model(Path(path).expanduser(), source), torch.device(device))
