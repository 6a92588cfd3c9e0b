"""From the words of `predict` and `export` to a Request. Torch is imported only if an experiment is named."""

import os
import re
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from concern.config.compose import is_file
from concern.config.resolve import absolute
from concern.errors import InputError
from experiment.catalogue import is_experiment
from experiment.inference.request import Request
from experiment.run.console import log
from labrig import flags

if TYPE_CHECKING:
    from experiment.config import ExperimentConfig


def read_request(arguments: Namespace, takes_inputs: bool) -> Request:
    """The words are a model, or experiment files laid over each other; then inputs and overrides."""
    files, rest = list(arguments.config or ()), list(arguments.words)
    if not (files or rest):
        raise InputError("name a checkpoint, a run folder or an experiment")
    files = files or [rest.pop(0)]
    while rest and is_experiment(rest[0]) and not (takes_inputs and Path(rest[0]).is_dir()):
        files.append(rest.pop(0))
    overrides = [word for word in rest if is_override(word) or not takes_inputs]
    inputs = [word for word in rest if word not in overrides]
    values = flags.given(flags.PREDICT, arguments)
    shorthands = partial(flags.overrides_for, values)
    if is_experiment(files[0]):
        load = partial(load_config, Namespace(**vars(arguments) | {"config": files, "words": overrides}))
        return Request(files[0], inputs, overrides, shorthands, arguments, load)
    if idle := [flag.long for flag in values if flag not in flags.OUTPUT]:
        if not os.path.exists(absolute(files[0])):  # noqa: PTH110 - any length
            raise InputError(f"there is no run folder or experiment file {files[0]}")
        raise InputError(f"{idle[0]} goes with an experiment file, but {files[0]} is a model")
    if len(files) > 1:
        raise InputError(f"name {files[1]} first, and give {files[0]} with --resume")
    return Request(files[0], inputs, overrides, shorthands, arguments, None)


def is_override(word: str) -> bool:
    """A text with a space before its first `=` is a prompt."""
    return bool(re.match(r"\S*=", word)) and not is_file(Path(word)) and not os.path.isdir(word)  # noqa: PTH112 - any length


def load_config(arguments: Namespace) -> "ExperimentConfig":
    from labrig.commands import shared

    config = shared.load_config(arguments, flags.PREDICT)
    for warning in config.document.warnings:
        log.warning(str(warning))
    return config
