"""Deciding which keys of a learning-rate schedule --lr and --epochs must also set."""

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
from experiment.optim.own_rates import builds_subclass_of
from experiment.tuning.rate_settings import (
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
    """Return the extra flags, with their values, that apply --lr and --epochs to the learning-rate schedule.

    A schedule may have its own rate or length, such as OneCycleLR's `max_lr`, which the flag must change too.
    For each such key, the result has a copy of the flag that sets that key.

    Args:
        config: The experiment with `flag_values` applied.
        flag_values: The flags on the command line, with their values.
        load: Returns the experiment with a different set of flags applied.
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
    """Return the dotted paths of the learning-rate schedule's keys that --lr must set.

    There are none if the schedule uses the optimizer's `lr`. Raise an InputError if the schedule ignores the
    optimizer's `lr` and has no key for its own rate, since --lr would then do nothing.
    """
    if not is_optimizer_rate_ignored(config):
        return []
    paths = schedule_rate_paths(config)
    receives_flags = any(takes_flags(call.component) for call in schedule_calls(config).values())
    if not paths and not receives_flags:  # A schedule that takes `cmd`, the flags, may read --lr.
        raise InputError(
            f"--lr would do nothing: {describe_ignored_rate(config)}. Override its own keys instead"
        )
    return paths


def length_paths_to_set(
    config: ExperimentConfig, load_without_flag: Callable[[], ExperimentConfig]
) -> list[str]:
    """Return the dotted paths of the learning-rate schedule's `epochs` keys that --epochs must set too.

    Those are the keys that mean the length of the run. In a class that labrig does not know, `epochs` could
    also be a period or a warm-up. It is then treated as the run's length if, without the flag, it equals
    `train.epochs`. Otherwise an InputError asks the user to set the two keys explicitly.

    Args:
        config: The experiment with --epochs applied.
        load_without_flag: Returns the experiment without --epochs.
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
    """Return `train.epochs` as it is without --epochs, or None if that leaves it unset or invalid."""
    try:
        return load_without_flag().settings.train.written_value("epochs")
    except ConfigError:
        return None
