"""Deciding which keys of a learning-rate schedule --lr and --epochs set, beside their usual settings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

from concern.config.mistakes import ConfigError
from concern.config.nodes import interpret
from concern.config.signature import takes_flags
from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.optim.learning_rates import DecayLearningRate
from experiment.tuning.rate_settings import (
    builds_subclass_of,
    describe_ignored_rate,
    is_optimizer_rate_ignored,
    schedule_calls,
    schedule_rate_paths,
)
from labrig.flags import Flag

FlagValues = dict[Flag, Any]


def flags_for_schedule(
    config: ExperimentConfig, flag_values: FlagValues, load: Callable[[FlagValues], ExperimentConfig]
) -> FlagValues:
    """Return a copy of --lr or --epochs, with its value, for each key of the schedule that it must set too.

    Args:
        config: The experiment with `flag_values` applied.
        load: Returns the experiment with other flags applied.
    """
    copies = {}
    for flag, value in flag_values.items():
        paths = []
        if flag.key == "lr":
            paths = rate_paths_to_set(config)
        elif flag.key == "epochs":
            other_flags = {
                other_flag: flag_values[other_flag] for other_flag in flag_values if other_flag != flag
            }
            paths = length_paths_to_set(config, partial(load, other_flags))
        for path in paths:
            # The value is given as a number, since the key may have no annotation to convert text by.
            copies[replace(flag, paths=path)] = interpret(value)
    return copies


def rate_paths_to_set(config: ExperimentConfig) -> list[str]:
    """Return the keys that --lr must set in a schedule that ignores the optimizer's rate; else no keys.

    Raise an InputError if such a schedule has no key for its rate, since the flag would then do nothing.
    """
    if not is_optimizer_rate_ignored(config):
        return []
    paths = schedule_rate_paths(config)
    receives_flags = any(takes_flags(call.component) for call in schedule_calls(config).values())
    if not paths and not receives_flags:  # A DB-style schedule may read the flag from its `cmd`.
        raise InputError(
            f"--lr would do nothing: {describe_ignored_rate(config)}. Override its own keys instead"
        )
    return paths


def length_paths_to_set(
    config: ExperimentConfig, load_without_flag: Callable[[], ExperimentConfig]
) -> list[str]:
    """Return the `epochs` keys of the schedule that stand for the run's length, which --epochs must set too.

    In a class that labrig does not know, `epochs` may as well be a period or a warm-up. It counts as the
    run's length if the file gives both the same value. If they differ, an InputError names the two keys.
    """
    epochs = config.settings.train.written_value("epochs")
    paths = []
    for path, call in schedule_calls(config).items():
        schedule_epochs = call.arguments.get("epochs")
        if schedule_epochs in (None, epochs):
            continue
        is_known_length = builds_subclass_of(call, DecayLearningRate, OneCycleLR)
        if not is_known_length and schedule_epochs != epochs_in_file(load_without_flag):
            raise InputError(
                f"--epochs: {call.name} has `epochs: {schedule_epochs}`, which may or may not mean the run's "
                f"length. Give `train.epochs={epochs}` in place of the flag, and `{path}.epochs={epochs}` "
                "too if it does"
            )
        paths.append(f"{path}.epochs")
    return paths


def epochs_in_file(load_without_flag: Callable[[], ExperimentConfig]) -> int | None:
    """Return `train.epochs` as it is without --epochs, or None if the experiment then has no such length."""
    try:
        return load_without_flag().settings.train.written_value("epochs")
    except ConfigError:
        return None
