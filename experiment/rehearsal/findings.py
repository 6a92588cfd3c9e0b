"""What people otherwise learn after a night's run."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter

import torch
from torch import Tensor, nn

from concern.interval import Interval
from concern.tables import figure
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.outputs import Outputs
from experiment.model.weights import first_few
from experiment.run.scores import Scores
from experiment.training.validator import Validator
from experiment.workflows.train_setup import Setup

TIMED_SECONDS, MOST_TIMED_STEPS = 2, 200


class GradientWatch:
    """Notes which parameters get a gradient other than zero, even if a step of the user's then clears it."""

    def __init__(self, model: nn.Module) -> None:
        self.trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        self.reached: set[str] = set()
        self.handles = [one.register_hook(partial(self.note, name)) for name, one in self.trained.items()]

    def note(self, name: str, gradient: Tensor | None) -> None:
        if name not in self.reached and gradient is not None and gradient.to_dense().any():
            self.reached.add(name)

    def warnings(self, optimized: set[Tensor]) -> list[str]:
        for handle in self.handles:
            handle.remove()
        found = []
        if names := [
            name for name, one in self.trained.items() if name not in self.reached and one.requires_grad
        ]:
            found.append(
                f"no gradient reached {first_few(names)}; the loss does not use them, or they lie behind a "
                "detach(). If that is meant, list them under `train.frozen`"
            )
        if names := [
            name for name in self.trained if name in self.reached and self.trained[name] not in optimized
        ]:
            found.append(
                f"no optimizer has {first_few(names)}, though they get a gradient; give them to one, or list "
                "them under `train.frozen`"
            )
        return found


def unsteady_validation(setup: Setup, validator: Validator) -> tuple[list[str], float | None]:
    """Warnings if the same weights score differently, and the seconds of a whole validation, if known."""
    if not (evaluator := setup.validation):
        return [], 0

    def scores_by(one: Evaluator) -> Scores:
        with validator.averaged_model():
            return one.evaluate(setup.model, Outputs())

    first = scores_by(evaluator)
    started = perf_counter()
    second = scores_by(evaluator)
    seconds = scaled_to_all_batches(perf_counter() - started, evaluator)
    if changes := differences(first, second):
        fix = "look for something that the model, the measurer or the dataset keeps from one pass to the next"
        return [f"the validation differs when repeated ({changes}); {fix}"], seconds
    # A loader without a dataset stands for a model that is scored on its own random draws.
    loaders = {name: one for name, one in evaluator.settings.data_loaders.items() if one.dataset is not None}
    reseeded = replace(setup.experiment, seed=setup.experiment.seed + 1)
    settings = replace(
        evaluator.settings, data_loaders={n: replace(one, num_workers=0) for n, one in loaders.items()}
    )
    with closing(reseeded.evaluator(settings, setup.device, setup.parallelism)) as other:
        other.most_batches = evaluator.most_batches
        if changes := differences(scores_by(other), first):
            fix = "look for dropout that ignores eval mode, or for random augmentation or shuffling"
            return [f"the validation differs when repeated with another seed ({changes}); {fix}"], seconds
    return [], seconds


def differences(one: Scores, other: Scores) -> str:
    return ", ".join(
        f"{loader}/{name} {figure(value)} and {figure(other[loader].get(name))}"
        for loader, metrics in one.items()
        for name, value in metrics.items()
        if repr(value) != repr(other[loader].get(name))
    )


def scaled_to_all_batches(seconds: float, evaluator: Evaluator) -> float | None:
    counts = [feed.batches_left() if feed.samples else None for feed in evaluator.feeds.values()]
    if all(loader.dataset is None for loader in evaluator.settings.data_loaders.values()):
        return seconds
    if None in counts:
        return None
    known = list(filter(None, counts))
    return seconds * sum(known) / sum(min(count, evaluator.most_batches or count) for count in known)


def time_needed(setup: Setup, take_step: Callable[[], None], validation_seconds: float | None) -> str:
    if (seconds := seconds_a_step(setup, take_step)) is None:
        return "the run is no longer than the rehearsal, so no step is left to time"
    text, steps = f"a step takes {duration(seconds)}", setup.length.steps
    if steps is None:
        return f"{text}; the stream has no length, so the whole run's time is unknown"
    total = steps * seconds
    text += f", so the run's {steps:,} steps would take about {duration(total)}"
    if setup.validation and validation_seconds:
        count = validations(setup.validation.settings.interval, steps, setup.length.epochs or 1, total)
        text += f", and {duration(total + count * validation_seconds)} with its {count:,} validations"
    return text


def most_workers(setup: Setup) -> int:
    return max(loader.num_workers for loader in setup.settings.data_loader.by_name().values())


def seconds_a_step(setup: Setup, take_step: Callable[[], None]) -> float | None:
    """Over further steps, with nothing else between them. The first find their batches fetched already."""
    ends = [perf_counter()]
    prefetched = math.ceil(2 * most_workers(setup) / setup.settings.accumulate)
    while not setup.length.is_over(setup.progress) and len(ends) <= MOST_TIMED_STEPS:
        take_step()
        torch.get_device_module(setup.device).synchronize(setup.device)
        ends.append(perf_counter())
        if len(ends) > 2 * prefetched + 2 and ends[-1] - ends[0] > TIMED_SECONDS:
            break
    timed = ends[min(prefetched, (len(ends) - 1) // 2) :]
    return (timed[-1] - timed[0]) / (len(timed) - 1) if len(timed) > 1 else None


def validations(interval: Interval, steps: int, epochs: int, seconds: float) -> int:
    if interval.unit == "time":
        return min(int(interval.amount), steps)
    span = {"step": steps, "epoch": epochs, "second": seconds}[interval.unit]
    return min(math.ceil(span / interval.amount), steps)


def duration(seconds: float) -> str:
    for unit, size, below in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172800)):
        if seconds < below:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 86400:.3g} days"
