"""`labrig find speed`: suggest the settings that make an experiment train faster."""

import json
import signal
from argparse import Namespace

from concern.errors import InputError
from concern.stdio import print_message
from concern.tables import format_duration, table
from data.loading.worker_processes import usable_cores
from experiment.config import ExperimentConfig
from experiment.distributed.launcher import process_count
from experiment.tuning.speed import SpeedAdvice, SpeedFinder, as_overrides
from experiment.tuning.timed_run import TimedRun


def find_speed(arguments: Namespace, config: ExperimentConfig) -> str:
    """Time the experiment with other settings, show what pays, and return the overrides as words or JSON."""
    config.require_training()
    if arguments.fast_dev_run or config.settings.debug:
        raise InputError("a debug run is too short to time; leave out --debug and --fast-dev-run")
    processes = process_count(config.settings.device, None, None)
    runs: list[TimedRun] = []

    def new_run(overrides: list[str]) -> TimedRun:
        """Return a run with these overrides. Only the first shows the experiment's warnings."""
        runs.append(TimedRun(config, overrides, "error" if runs else "warning"))
        return runs[-1]

    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # The runs' folders must go then too.
    try:
        advice = SpeedFinder(new_run, max(usable_cores() // processes, 1)).find()
    finally:
        signal.signal(signal.SIGTERM, handler)
    print_message(f"\n{describe_advice(advice)}")
    overrides = as_overrides(advice.settings)
    if processes > 1:
        print_message(f"This was timed on one GPU with the whole batch, whereas `train` uses {processes}.")
    if arguments.num_workers is not None and any(path.endswith(".num_workers") for path in advice.settings):
        print_message("Train without --num-workers, since a flag wins over an override.")
    if arguments.json:
        return json.dumps({"overrides": overrides, "speedup": round(advice.speedup, 3)})
    return " ".join(overrides)


def describe_advice(advice: SpeedAdvice) -> str:
    """Return a table of the overrides that pay, with their gains and their effects on the result's bits."""
    if not advice.gains:
        return "No setting made this experiment clearly faster."
    rows = [["override", "speedup", "the result's bits"]]
    for gain in advice.gains:
        bits = "change" if gain.changes_bits else "stay the same"
        if gain.changes_bits and not advice.is_repeatable:
            bits = "differ between any two runs"
        rows.append([" ".join(as_overrides(gain.settings)), f"{gain.speedup:.2f}×", bits])
    before, after = map(format_duration, advice.step_seconds)
    return f"{table(rows)}\nTimed anew, a step is {advice.speedup:.2f}× as fast: {after} instead of {before}."
