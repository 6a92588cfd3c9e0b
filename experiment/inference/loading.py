"""Finding the checkpoint and the loaders that a command means, and the model that they belong to."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from concern.config.plan import Call
from concern.errors import InputError, suggest
from concern.files import shown
from concern.seeding import generators_kept
from experiment.checkpoints.file import newest_first, read_checkpoint
from experiment.checkpoints.loading import load_model
from experiment.config import ExperimentConfig, Given
from experiment.model.modes import hand_back
from experiment.run.folder import is_run, may_be_checkpoint, model_folder, run_of
from experiment.run.info import read_info
from structure.joined import users_module


def choose_checkpoint(config: ExperimentConfig, preferred: tuple[str, ...]) -> Path:
    """The one that `resume` names, or else the first of `preferred` that the chosen run has."""
    given = config.settings.evaluation.resume or config.settings.validation.resume
    if isinstance(given, Path) and not is_run(given):
        return given
    run = given if isinstance(given, Path) else config.chosen_run()
    if run is None:
        version = config.settings.version
        wanted = "run" if version is None else f"version_{version}"
        is_debug = config.home.with_name(f"{config.home.name}_debug").is_dir()
        raise InputError(
            f"there is no checkpoint to score: {config.searched_home} holds no {wanted}; "
            + ("add --debug to score the debug run" if is_debug else "train first, or give --resume PATH")
        )
    if given in ("final", "best"):
        preferred = (given,)
    elif config.settings.train.model_saver.best_only:
        preferred = ("best", "final")
    folder = model_folder(run, config.settings.train.model_saver.dir_path)
    for name in preferred:
        if (folder / name).exists():
            return folder / name
    newest = next(iter(newest_first(folder)), None)
    advice = f"its newest is --resume {shown(newest)}" if newest else "it has no other either"
    status = read_info(run).get("status", "unknown")
    raise InputError(f"{shown(run)} (status: {status}) has no checkpoint `{preferred[0]}`; {advice}")


def choose_loaders(config: ExperimentConfig, name: str | None, needed: bool) -> Call | None:
    sections = [
        section.call
        for section in (config.settings.evaluation, config.settings.validation)
        if section.call and section.data_loaders
    ]
    if not sections:
        if needed:
            raise InputError(f"{config.title} has no `data_loaders` under `evaluation` or `validation`")
        return None
    if name is None:
        return sections[0]
    for section in sections:
        if loader := section.arguments["data_loaders"].get(name):
            return replace(section, arguments=section.arguments | {"data_loaders": {name: loader}})
    names = [one for section in sections for one in section.arguments["data_loaders"]]
    raise InputError(f"--data: there is no loader `{name}`; {suggest(name, names)}")


def find_model(path: Path, experiment: Sequence[Given] | None = None) -> tuple[ExperimentConfig, Path]:
    """The experiment and the checkpoint that a run folder or a checkpoint stands for."""
    path = path.absolute()
    if is_run(path):
        config = ExperimentConfig(
            path if experiment is None else experiment, {"evaluation.resume": str(path)}
        )
        return config, choose_checkpoint(config, ("final",))
    if not may_be_checkpoint(path):
        raise InputError(f"there is no run folder or checkpoint {path}")
    if not (source := run_of(path) if experiment is None else experiment):
        # An experiment names code to run, so it is never taken from inside a file of weights.
        raise InputError(f"{shown(path)} lies in no run folder; name its experiment file too")
    return ExperimentConfig(source), path


def load_trained(config: ExperimentConfig, checkpoint: Path, device: torch.device) -> nn.Module:
    with generators_kept():
        model = config.build_model_alone(device)
    load_model(model, read_checkpoint(checkpoint), checkpoint)
    return users_module(hand_back(model))
