"""The chosen size and thresholds as an experiment file, which is laid over the run's own."""

import logging
from pathlib import Path
from typing import Any

import yaml

from concern.config.nodes import KeyPath
from concern.config.plan import Call
from experiment.config import ExperimentConfig
from experiment.tasks.detection.thresholds.search import Choice
from experiment.tasks.detection.thresholds.sizes import as_written, has_one_size, resizers_in

log = logging.getLogger("labrig")

REPRESENTER = ("structure", "representer")
HEADING = "# `labrig find thresholds` chose this"


def chosen_settings(config: ExperimentConfig, choice: Choice) -> dict[KeyPath, Any]:
    """Return the chosen values by key path. A path starts at a top-level key or at a definition's name."""
    representer: Any = config.settings.structure.representer
    # The thresholds suit only the kind of region, and the map, for which they were chosen.
    arguments = {key: value for key, value in representer.arguments.items() if key in ("polygon", "dest")}
    arguments |= choice.chosen.point.arguments
    settings: dict[KeyPath, Any] = {(*REPRESENTER, key): value for key, value in arguments.items()}
    if resizing := choice.chosen.resizing:
        for resizer in resizers_to_change(config, choice):
            settings[*resizer.path, "augmenter_args"] = [as_written(resizing)]
    return settings


def resizers_to_change(config: ExperimentConfig, choice: Choice) -> list[Call]:
    """Return the data processes of scoring and predicting that resize as the searched loader's do.

    A process with another size may be meant for other images, so it keeps that size, with a warning.
    """
    settings = config.settings
    searched = resizers_in(settings.validation.data_loaders[choice.loader])[0]
    resizers = []
    for resizer in resizers_in([settings.validation.call, settings.evaluation.call, settings.task]):
        if has_one_size([searched, resizer]):
            resizers.append(resizer)
        else:
            log.warning(f"{resizer} keeps its size, which was not that of `{choice.loader}`")
    return resizers


def as_experiment_file(config: ExperimentConfig, settings: dict[KeyPath, Any], origin: str) -> str:
    """Return the text of a file that changes these settings of the experiment.

    `origin` ends the first sentence of the file's comment, and says how the settings were chosen.
    """
    tree: dict[str, Any] = {}
    for (*outer_keys, key), value in settings.items():
        mapping = tree
        for outer_key in outer_keys:
            mapping = mapping.setdefault(outer_key, {})
        mapping[key] = value
    names = [
        name
        for name in tree
        if name in config.document.definitions and name not in config.document.plan.arguments
    ]
    if names:
        tree["define"] = [{"name": name, "base": name, **tree.pop(name)} for name in names]
    comment = f"{HEADING} {origin}. In a command, put this file after the run."
    return f"{comment}\n{yaml.safe_dump(tree, sort_keys=False, default_flow_style=None)}"


def is_choice_file(file: Path) -> bool:
    """Return whether a file holds an earlier choice, which a new one may replace."""
    return file.is_file() and file.read_bytes().startswith(HEADING.encode())
