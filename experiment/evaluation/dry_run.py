"""Scoring the first validation batch before training, to detect missing settings early.

This only makes an error appear sooner, and never affects a result. The dataset, the representer and the
measurer run in forked processes, so whatever state they have stays as it is.
"""

import logging
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from concern.errors import UndeclaredError
from concern.forked import run_in_fork
from concern.restoring import dry_running
from concern.seeding import CPU
from concern.tensors import map_tensors, to_device
from data.dataset_interface import is_stream
from data.loading.contents import iterators_in
from experiment.distributed.collectives import Communicates, WithoutCollectives
from experiment.evaluation.batch_scorer import BatchScorer
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.measurers import is_metric
from experiment.evaluation.metric_inputs import class_count
from experiment.evaluation.metric_pass import MetricPass
from experiment.evaluation.values import as_floats
from experiment.model.forward import read_loss
from experiment.run.directions import Mode
from structure.joined import Joined, switch_to_eval, users_module

log = logging.getLogger("labrig")

ScoresAndModes = tuple[dict[str, float], dict[str, Mode]]


def score_first_batch(evaluator: Evaluator, model: nn.Module, needs_scores: bool) -> dict[str, float] | None:
    """Score the first validation batch before training, and return the scores, or None if that fails.

    This detects missing settings early: raise UndeclaredError if the batch shows that the experiment file
    needs a key such as `structure.target`. If `needs_scores` is False, only the work needed for that check is
    done, and the result may be None. Every process must call this, and all get the same answer.
    """
    # The builder's models know their target, and their class axis unless a representer may have moved it.
    structure = evaluator.structure
    may_lack_keys = is_metric(structure.measurer) and (structure.representer or not isinstance(model, Joined))
    if not (needs_scores or may_lack_keys or evaluator.scorer.run_model):
        return None

    def dry_run() -> ScoresAndModes | UndeclaredError | None:
        """On the main process, score the batch. Return an UndeclaredError, so that all ranks can raise it."""
        if not evaluator.group.is_main:
            return None
        try:
            return dry_run_on_main(evaluator, model, needs_scores)
        except Communicates:  # The check at the first step refuses this in all processes.
            return None
        except UndeclaredError as error:
            return error
        except Exception as error:  # A hook may not have prepared the model yet. A real bug will recur.
            log.debug(f"the dry run of a validation failed: {error!r}")
            return None

    # A Joined wrapper must keep what it learns about the labels, so only its module and loss are restored.
    with dry_running(model.parts if isinstance(model, Joined) else [model], evaluator.device):
        switch_to_eval(users_module(model), only_leaves=False)
        local_outcome = evaluator.run_alone(dry_run)
    outcome = evaluator.group.run_on_main(lambda: local_outcome)
    if isinstance(outcome, UndeclaredError):
        raise outcome
    if outcome is None:
        return None
    scores, modes = outcome
    evaluator.metric_modes |= modes
    return scores


def dry_run_on_main(evaluator: Evaluator, model: nn.Module, needs_scores: bool) -> ScoresAndModes | None:
    """Score the first validation batch, and return `(scores, modes)`, or None if that is skipped or fails.

    `modes` says whether "max" or "min" is better for each score, where torchmetrics declares that. Loading
    and measuring run in forked subprocesses, so the dataset and the measurer keep their state. If
    `needs_scores` is False, the batch is scored only if its class axis may be ambiguous.
    """
    scorer = evaluator.scorer
    loader = next(iter(evaluator.settings.data_loaders.values()))
    # An iterable dataset may be readable only once, and a fork would move the position of an open file.
    if loader.dataset is not None and (is_stream(type(loader.dataset)) or iterators_in(loader.dataset)):
        return None
    fetched = run_in_fork(lambda: loader.without_workers().feed(scorer.seed, training=False).first_batch())
    if fetched is None:
        return None
    batch = to_device(fetched.content, evaluator.device)
    if scorer.run_model and not needs_scores:
        scorer.predict(
            model, batch, 0, limit=0
        )  # This checks the model and the batch, and generates nothing.
        return None
    if not (needs_scores or is_class_axis_ambiguous(scorer, model, batch)):
        return None
    with WithoutCollectives() if evaluator.group.size > 1 else nullcontext():
        scorer.observe_labels(model, batch)
        losses = read_loss(scorer.forward(model, batch, 0, training=True))[1] if scorer.reports_loss else {}
        loss_scores = {name: float(value) for name, value in losses.items()}
        if evaluator.structure.measurer is None:
            return loss_scores, {}
        pred = scorer.predict(model, batch, 0, limit=1)
    batch, pred = map_tensors((batch, pred), lambda tensor: tensor.cpu())
    measured = run_in_fork(partial(measure_batch, scorer, model, batch, pred))
    if measured is None:
        return None
    scores, modes = measured
    return scores | loss_scores, modes


def is_class_axis_ambiguous(scorer: BatchScorer, model: nn.Module, batch: Any) -> bool:
    """Return whether the target's shape leaves it open which axis of the output holds the classes.

    That is so if every dimension of the target after the batch dimension equals the number of classes C. A
    target of shape (N, C) implies an output of shape (N, C, C), whose classes may be on axis 1 or 2. Raise
    UndeclaredError if it is not clear which of the batch's keys is the target.
    """
    target = scorer.metric_inputs.target_of(model, batch)
    measurer: Any = scorer.structure.measurer
    return isinstance(target, Tensor) and set(target.shape[1:]) == {class_count(measurer)}


def measure_batch(scorer: BatchScorer, model: nn.Module, batch: Any, pred: Any) -> ScoresAndModes:
    """Score a single batch on the CPU, and return `(scores, modes)`.

    `modes` says whether "max" or "min" is better for each score. It is empty unless the measurer is a
    torchmetrics metric.
    """
    measurer = scorer.measurer_for_pass(CPU, is_main=True)
    raw, _ = scorer.measure(model, measurer, batch, pred, scorer.output_of(batch, pred))
    scores = as_floats(measurer.gather_measure([raw], log))
    return scores, measurer.modes if isinstance(measurer, MetricPass) else {}
