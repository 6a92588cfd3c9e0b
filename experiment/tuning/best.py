"""An experiment's overrides and flags as a small file that imports it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from concern.config.compose import ROOT
from concern.config.mistakes import ConfigError
from concern.config.nodes import Items, Node, Scalar, Table, interpret
from concern.config.syntax import escape
from concern.files import write_text
from experiment.catalogue import RECIPES
from experiment.config import ExperimentConfig
from experiment.run.differences import essential_settings


def write_variant(config: ExperimentConfig, file: Path, comment: str) -> None:
    """Where one file cannot say what several overrides did, the whole experiment is written."""
    config = config.with_overrides({"name": f"{config.name}_best"})
    heading = f"# {comment}\n"
    write_text(
        file, heading + yaml.safe_dump(variant(config, file.parent), sort_keys=False, allow_unicode=True)
    )
    with suppress(ConfigError):
        if essential_settings(ExperimentConfig(file).yaml()) == essential_settings(config.yaml()):
            return
    write_text(file, heading + config.yaml())


def variant(config: ExperimentConfig, folder: Path) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, layers in config.document.overridden.items():
        for layer in layers:
            changes[name] = merged(changes.get(name), as_data(layer))
    imports = [one.stem if one.parent == RECIPES else path_from(folder, one) for one in config.files]
    settings = changes.pop(ROOT)
    definitions = [{"name": name, "base": name} | values for name, values in changes.items()]
    return {"import": imports} | ({"define": definitions} if definitions else {}) | settings


def path_from(folder: Path, file: Path) -> str:
    """Relative within the project, so that it may be moved."""
    if folder.is_relative_to(Path.cwd()) and file.is_relative_to(Path.cwd()):
        return Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()
    return str(file)


def as_data(node: Node) -> Any:
    if isinstance(node, Table):
        return {key: as_data(entry.node) for key, entry in node.entries.items()}
    if isinstance(node, Items):
        return list(map(as_data, node.items))
    assert isinstance(node, Scalar)
    value = interpret(node.text) if node.literal else node.natural  # a flag's text is never a placeholder
    return escape(value) if node.literal and isinstance(value, str) else value


def merged(under: Any, over: Any) -> Any:
    if not isinstance(over, dict):
        return over
    if isinstance(under, list) and over.keys() <= set(map(str, range(len(under)))):
        return [merged(item, over.get(str(place), item)) for place, item in enumerate(under)]
    if isinstance(under, str):
        under = {"base": under[1:]} if under.startswith("^") else {"class": under}
    if not isinstance(under, dict):
        return over
    return under | {key: merged(under.get(key), value) for key, value in over.items()}
