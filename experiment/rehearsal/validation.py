"""Repeating a validation, to see whether the same weights get the same scores and how long that takes."""

from contextlib import closing
from dataclasses import replace
from time import perf_counter

from concern.tables import format_score
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.outputs import Outputs
from experiment.run.scores import Scores
from experiment.training.validator import Validator
from experiment.workflows.evaluators import make_evaluator
from experiment.workflows.train_setup import Setup


def repeat_validation(setup: Setup, validator: Validator) -> tuple[list[str], float | None]:
    """Check that validation is repeatable: score the same weights twice, and once more with another seed.

    Return a list of warnings, which has one item if the scores differ, and the estimated seconds of a full
    validation. The estimate is None if a loader has no length, and 0 if the run has no validation.
    """
    evaluator = setup.validation
    if not evaluator:
        return [], 0

    def validate_with(evaluator: Evaluator) -> Scores:
        """Return the evaluator's scores for the model, with its averaged weights if the run has `ema`."""
        with validator.averaged_model():
            return evaluator.evaluate(setup.model, Outputs())

    first_scores = validate_with(evaluator)
    start_time = perf_counter()
    second_scores = validate_with(evaluator)
    seconds = seconds_for_all_batches(perf_counter() - start_time, evaluator)
    if changes := describe_differences(first_scores, second_scores):
        fix = "look for something that the model, the measurer or the dataset keeps from one pass to the next"
        return [f"the validation differs when repeated ({changes}); {fix}"], seconds
    with closing(evaluator_with_another_seed(setup, evaluator)) as reseeded_evaluator:
        if changes := describe_differences(validate_with(reseeded_evaluator), first_scores):
            fix = "look for dropout that ignores eval mode, or for random augmentation or shuffling"
            return [f"the validation differs when repeated with another seed ({changes}); {fix}"], seconds
    return [], seconds


def evaluator_with_another_seed(setup: Setup, evaluator: Evaluator) -> Evaluator:
    """Return an evaluator like `evaluator`, but with another seed and without workers.

    A loader without a dataset is left out, since its model is meant to be scored on its own random draws.
    """
    loaders = {
        name: replace(loader, num_workers=0)
        for name, loader in evaluator.settings.data_loaders.items()
        if loader.dataset is not None
    }
    experiment = replace(setup.experiment, seed=setup.experiment.seed + 1)
    settings = replace(evaluator.settings, data_loaders=loaders)
    reseeded_evaluator = make_evaluator(experiment, settings, setup.device, setup.parallelism)
    reseeded_evaluator.max_scored_batches = evaluator.max_scored_batches
    return reseeded_evaluator


def describe_differences(scores: Scores, other_scores: Scores) -> str:
    """Return a string that lists both values of each score that differs. It is empty if none does."""
    return ", ".join(
        f"{loader}/{name} {format_score(value)} and {format_score(other_scores[loader].get(name))}"
        for loader, metrics in scores.items()
        for name, value in metrics.items()
        if repr(value) != repr(other_scores[loader].get(name))  # Comparing reprs makes NaN equal NaN.
    )


def seconds_for_all_batches(seconds: float, evaluator: Evaluator) -> float | None:
    """Estimate the seconds of a full validation, given the `seconds` that its first few batches took.

    The result is None if the number of a loader's batches is unknown.
    """
    if all(loader.dataset is None for loader in evaluator.settings.data_loaders.values()):
        return seconds
    all_batches = timed_batches = 0
    for feed in evaluator.feeds.values():
        count = feed.batches_left() if feed.samples else None
        if count is None:
            return None
        all_batches += count
        timed_batches += min(count, evaluator.max_scored_batches or count)
    return seconds * all_batches / timed_batches
