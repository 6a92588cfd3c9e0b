"""The Python API, for notebooks and tests."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from experiment.config import ExperimentConfig
from experiment.inference.loading import find_model, load_trained
from experiment.provenance.run_code import CodeChoice
from experiment.workflows.evaluate import evaluate
from experiment.workflows.result import Result
from experiment.workflows.train import train

FileOrDict = str | os.PathLike[str] | Mapping[str, Any]


class LoadedExperiment:
    """A checked experiment that is ready to train or evaluate, as `labrig.load` returns it.

    Each call of `train` or `evaluate` builds the model, the datasets and the other components anew, except
    for those that were given to `load` as already built objects.
    """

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
        """Score a checkpoint as `labrig eval` does, and keep the scores with its run.

        The scores are kept with the run. Result files are written only with a `result_dir`.

        Args:
            data: The name of the only loader to score, as with --data.
            visualize: Whether to save pictures in `result_dir` too.
        """
        if visualize and result_dir is None:
            raise ValueError("visualize=True needs a result_dir for the pictures")
        return evaluate(self._config, data, Path(result_dir).absolute() if result_dir else None, visualize)


def load(
    file: FileOrDict | Sequence[FileOrDict],
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    code: CodeChoice | None = None,
) -> LoadedExperiment:
    """Read and check an experiment, or raise an InputError with all its mistakes.

    Args:
        file: An experiment file, a run folder, a recipe's name, or a dict with the keys of a file. In a
            dict, any component may be a class or an already built object. Several of these in a list are
            merged, and later ones override earlier ones.
        overrides: `{"train.epochs": 5}` or `["train.epochs=5"]`.
        code: "saved" for the code that a run saved, or "current" for today's files. By default, scoring and
            repeating a run use its saved code, and a resume uses today's.
    """
    overrides = [overrides] if isinstance(overrides, str) else overrides
    return LoadedExperiment(ExperimentConfig(as_layers(file), overrides, code_choice=code))


def as_layers(source: FileOrDict | Sequence[FileOrDict]) -> list[str | Mapping[str, Any]]:
    """Return one or several experiment files or dicts as a list, with each file's path as a string."""
    layers = [source] if isinstance(source, str | os.PathLike | Mapping) else source
    return [layer if isinstance(layer, Mapping) else os.fspath(layer) for layer in layers]


def load_model(
    path: str | os.PathLike[str],
    experiment: FileOrDict | Sequence[FileOrDict] | None = None,
    device: str | torch.device = "cpu",
    *,
    code: CodeChoice | None = None,
) -> torch.nn.Module:
    """Build a trained model and return it, as your own `nn.Module` with its weights loaded, in eval mode.

    Args:
        path: A checkpoint, or a run folder. From a run folder, the checkpoint that `labrig eval` would score
            is loaded.
        experiment: The experiment that describes the model, in any form that `load` accepts. The default is
            the run's config.yaml.
        code: "current" builds the model with today's files, and not with the code that the run saved.
    """
    source = None if experiment is None else as_layers(experiment)
    return load_trained(*find_model(Path(path).expanduser(), source, code), torch.device(device))
