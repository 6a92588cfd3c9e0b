"""Writing an experiment's overrides and flags as a small file that imports it, such as `best.yaml`."""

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
    """Write a file that imports the experiment's files, sets its overrides, and names it `<name>_best`.

    One small file cannot always say what several overrides did. So the file is read back, and if it gives
    other settings, the whole resolved experiment is written in its place.
    """
    config = config.with_overrides({"name": f"{config.name}_best"})
    heading = f"# {comment}\n"
    content = variant_content(config, file.parent)
    write_text(file, heading + yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
    with suppress(ConfigError):
        if essential_settings(ExperimentConfig(file).yaml()) == essential_settings(config.yaml()):
            return
    write_text(file, heading + config.yaml())


def variant_content(config: ExperimentConfig, folder: Path) -> dict[str, Any]:
    """Return the keys of a file in `folder` that imports the experiment's files and sets its overrides."""
    changes_by_definition: dict[str, Any] = {}
    for name, layers in config.document.overridden.items():
        for layer in layers:
            changes_by_definition[name] = merge_override(
                changes_by_definition.get(name), as_plain_data(layer)
            )
    top_level_changes = changes_by_definition.pop(ROOT)
    content: dict[str, Any] = {"import": [import_path(file, folder) for file in config.files]}
    if changes_by_definition:
        content["define"] = [
            {"name": name, "base": name} | changes for name, changes in changes_by_definition.items()
        ]
    return content | top_level_changes


def import_path(file: Path, folder: Path) -> str:
    """Return how an experiment in `folder` should name `file` in its `import`.

    A recipe goes by its name. Within the working directory the path is relative, so the project can be moved.
    """
    if file.parent == RECIPES:
        return file.stem
    if folder.is_relative_to(Path.cwd()) and file.is_relative_to(Path.cwd()):
        return Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()
    return str(file)


def as_plain_data(node: Node) -> Any:
    """Return an override's node as dicts, lists and scalars, which mean the same when written as YAML."""
    if isinstance(node, Table):
        return {key: as_plain_data(entry.node) for key, entry in node.entries.items()}
    if isinstance(node, Items):
        return [as_plain_data(item) for item in node.items]
    assert isinstance(node, Scalar)
    if not node.literal:
        return node.natural_value
    # A flag's text is taken as it is, so in a file nothing in it may be read as a placeholder.
    value = interpret(node.text)
    return escape(value) if isinstance(value, str) else value


def merge_override(earlier: Any, later: Any) -> Any:
    """Return one value that has the effect of two overrides, the `later` applied over the `earlier`.

    A mapping changes the keys of an earlier mapping, the items of an earlier list that its keys number, or
    the arguments of a component that was given as a class name or `^name`. Any other value replaces.
    """
    if not isinstance(later, dict):
        return later
    if isinstance(earlier, list) and later.keys() <= {str(index) for index in range(len(earlier))}:
        return [merge_override(item, later.get(str(index), item)) for index, item in enumerate(earlier)]
    if isinstance(earlier, str):
        earlier = {"base": earlier[1:]} if earlier.startswith("^") else {"class": earlier}
    if not isinstance(earlier, dict):
        return later
    return earlier | {key: merge_override(earlier.get(key), value) for key, value in later.items()}
