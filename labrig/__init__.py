"""Run PyTorch experiments from one YAML file.

    result = labrig.load("experiment.yaml", {"train.epochs": 5}).train()

Importing labrig does not import torch; the names below load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from labrig.shadowing import refuse_shadowing

if TYPE_CHECKING:
    from concern import AverageMeter, __version__
    from concern.errors import InputError, RunError
    from experiment.tasks.detection.detector import Region
    from experiment.tasks.documents.predictor import Predictor
    from experiment.training.trainer import Trainer
    from experiment.workflows.result import Result
    from labrig.api import LoadedExperiment, load, load_model

__all__ = [
    "AverageMeter",
    "InputError",
    "LoadedExperiment",
    "Predictor",
    "Region",
    "Result",
    "RunError",
    "Trainer",
    "__version__",
    "load",
    "load_model",
]

_HOMES = {
    "AverageMeter": "concern",
    "InputError": "concern.errors",
    "LoadedExperiment": "labrig.api",
    "Predictor": "experiment.tasks.documents.predictor",
    "Region": "experiment.tasks.detection.detector",
    "Result": "experiment.workflows.result",
    "RunError": "concern.errors",
    "Trainer": "experiment.training.trainer",
    "__version__": "concern",
    "load": "labrig.api",
    "load_model": "labrig.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labrig' has no attribute {name!r}")
    from concern.extras import explaining_torch

    with explaining_torch(f"labrig.{name}"):
        return getattr(importlib.import_module(_HOMES[name]), name)


refuse_shadowing()
