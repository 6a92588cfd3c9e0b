"""Making the evaluator of an experiment's `validation` or `evaluation` section."""

import torch

from data.loading.feeds import Feed
from experiment.distributed.parallelism import Parallelism
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.settings import ValidationSettings
from experiment.experiment import Experiment


def make_evaluator(
    experiment: Experiment,
    section: ValidationSettings,
    device: torch.device,
    parallelism: Parallelism,
    training_feed: Feed | None = None,
) -> Evaluator:
    """Return an evaluator for a `validation` or `evaluation` section's loaders. The caller must close it.

    During training, pass `training_feed`, which supplies the training batches. If training and validation
    read the same dataset, the evaluator can then leave that dataset's state unchanged.
    """
    return Evaluator(
        experiment.structure,
        section,
        seed=experiment.seed,
        precision=experiment.precision,
        flags=experiment.cmd,
        max_batches=experiment.max_batches,
        device=device,
        parallelism=parallelism,
        training_feed=training_feed,
    )
