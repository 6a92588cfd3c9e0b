"""Timing a few steps, and estimating from them how long the whole run would take."""

import math
from collections.abc import Callable
from time import perf_counter

import torch

from concern.interval import Interval
from concern.tables import format_duration
from data.loading.worker_processes import PREFETCHED_BATCHES
from experiment.workflows.train_setup import Setup

TIMED_SECONDS = 2
MAX_TIMED_STEPS = 200


def estimate_run_time(setup: Setup, take_step: Callable[[], None], validation_seconds: float | None) -> str:
    """Time some further steps, and return a sentence that says how long a step and the whole run take.

    `validation_seconds` is the time of one full validation. With None or 0, validations are left out.
    """
    step_seconds = measure_step_seconds(setup, take_step)
    if step_seconds is None:
        return "the run is no longer than the rehearsal, so no step is left to time"
    text = f"a step takes {format_duration(step_seconds)}"
    steps = setup.length.steps
    if steps is None:
        return f"{text}; the stream has no length, so the whole run's time is unknown"
    seconds = steps * step_seconds
    text += f", so the run's {steps:,} steps would take about {format_duration(seconds)}"
    if setup.validation and validation_seconds:
        count = count_validations(
            setup.validation.settings.interval, steps, setup.length.epochs or 1, seconds
        )
        text += (
            f", and {format_duration(seconds + count * validation_seconds)} with its {count:,} validations"
        )
    return text


def largest_worker_count(setup: Setup) -> int:
    """Return the largest `num_workers` among the training loaders."""
    return max(loader.num_workers for loader in setup.settings.data_loader.by_name().values())


def measure_step_seconds(setup: Setup, take_step: Callable[[], None]) -> float | None:
    """Take steps for about `TIMED_SECONDS` and return their mean time, or None if the run has no step left.

    The first steps do not count, since the workers have fetched their batches already.
    """
    end_times = [perf_counter()]
    prefetched_steps = math.ceil(PREFETCHED_BATCHES * largest_worker_count(setup) / setup.settings.accumulate)
    while not setup.length.is_over(setup.progress) and len(end_times) <= MAX_TIMED_STEPS:
        take_step()
        torch.get_device_module(setup.device).synchronize(setup.device)
        end_times.append(perf_counter())
        if len(end_times) > 2 * prefetched_steps + 2 and end_times[-1] - end_times[0] > TIMED_SECONDS:
            break
    skipped_steps = min(prefetched_steps, (len(end_times) - 1) // 2)
    timed_steps = len(end_times) - 1 - skipped_steps
    if not timed_steps:
        return None
    return (end_times[-1] - end_times[skipped_steps]) / timed_steps


def count_validations(interval: Interval, steps: int, epochs: int, seconds: float) -> int:
    """Return how many validations a run of this length has at this interval. A step has at most one."""
    if interval.unit == "time":  # The interval is written as `20 times`.
        return min(int(interval.amount), steps)
    run_length = {"step": steps, "epoch": epochs, "second": seconds}[interval.unit]
    return min(math.ceil(run_length / interval.amount), steps)
