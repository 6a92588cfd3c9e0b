"""What the commands that take an experiment have in common."""

import os
import shlex
import shutil
import sys
import zipfile
from argparse import Namespace
from functools import partial
from pathlib import Path

from concern.config.compose import Composition, is_file
from concern.config.document import require_file
from concern.config.mistakes import Report
from concern.config.nodes import interpret
from concern.config.registry import Registry
from concern.errors import InputError
from concern.files import shown
from experiment.catalogue import is_experiment, locate, new_registry
from experiment.config import ExperimentConfig
from experiment.distributed.launcher import STARTED, launch, process_count
from experiment.distributed.ranks import current_rank, is_launched
from experiment.run.folder import is_sharded_checkpoint
from experiment.workflows.context import showing_messages
from labrig.flags import Flag, given, overrides_for


def load_config(arguments: Namespace, flags: list[Flag]) -> ExperimentConfig:
    return config_for(*files_and_overrides(arguments), arguments, flags)


def files_and_overrides(arguments: Namespace) -> tuple[list[str], list[str]]:
    files = list(arguments.config or ())
    overrides: list[str] = []
    for word in arguments.words:
        if "=" in word:
            names_a_file = is_file(Path(word)) or is_file(locate(word))
        else:  # a later word may be a misspelt file, or an override that lacks its `=`
            names_a_file = not files or is_file(Path(word)) or is_experiment(word) or "/" in word
        if names_a_file and files and is_weights(word):
            raise InputError(f"{word} holds weights, not settings; give it with --resume or --weights")
        (files if names_a_file else overrides).append(word)
    if not files:
        raise InputError("name an experiment file, or a recipe such as `quickstart`")
    return files, overrides


def is_weights(word: str) -> bool:
    return (
        Path(word).suffix == ".safetensors" or zipfile.is_zipfile(word) or is_sharded_checkpoint(Path(word))
    )


def config_for(
    files: list[str], words: list[str], arguments: Namespace, flags: list[Flag]
) -> ExperimentConfig:
    values = given(flags, arguments)
    typed = {
        flag.key: interpret(one) if flag.value in ("N", "P", "RATE") else one for flag, one in values.items()
    }
    return ExperimentConfig(files, words, partial(overrides_for, values), typed)


def start_processes(
    config: ExperimentConfig, arguments: Namespace, most: int | None = None, device: str | None = None
) -> int | None:
    """Run this command in several processes if it should be, and return their exit status."""
    asked = arguments.num_gpus
    if is_launched():
        local = int(os.environ.get("LOCAL_WORLD_SIZE", current_rank().size))
        if asked and asked not in (local, current_rank().size):
            raise InputError(f"--num-gpus is {asked}, but the launcher started {local} here; leave it out")
        arguments.started = float(os.environ.get(STARTED, arguments.started))
        return None
    count = process_count(device or config.settings.device, asked, most)
    return launch(count, arguments.port_offset, arguments.started) if count > 1 else None


def print_config(config: ExperimentConfig, arguments: Namespace) -> bool:
    """Print the resolved experiment if that is all that was asked for."""
    if asked := arguments.print_config_only or arguments.origins:
        with showing_messages(config):
            print(config.yaml(arguments.origins), end="")
    return asked


def registry_for(files: list[str] | None) -> Registry:
    """The built-ins, and the packages of an experiment that need not be right in other ways."""
    registry, report = new_registry(), Report()
    if files:
        paths = [locate(file) for file in files]
        for path in paths:
            require_file(path)
        for package in Composition(paths, report, registry.recipes, registry.is_settings).packages:
            registry.add_package(package, report)
        if report.mistakes:
            raise report.error()
    return registry


def command_line(command: str, *words: str) -> str:
    """A command to paste, in the form that the user called this one."""
    program = Path(sys.argv[0])
    if program.name in ("train.py", "eval.py"):
        start = [short(sys.executable), str(program.with_name(f"{command}.py"))]
    elif program.stem == "labrig":
        start = [short(str(program)), command]
    else:
        start = [short(sys.executable), "-m", "labrig", command]
    return shlex.join([*start, *words])


def short(program: str) -> str:
    name, path = Path(program).name, Path(os.path.abspath(program))  # noqa: PTH100 - a venv's links must stay
    found = shutil.which(name)
    return name if found and Path(found).absolute() == path else shown(path)
