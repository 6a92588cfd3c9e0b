"""What ships with labrig, by name: its components and its recipes. Finding them needs no torch."""

import os
from pathlib import Path

from concern.config.registry import Registry, catalogue
from experiment.run.folder import is_run, is_sharded_checkpoint

RECIPES = Path(__file__).resolve().parent.parent / "experiments"


def shipped_recipes() -> dict[str, Path]:
    return {file.relative_to(RECIPES).with_suffix("").as_posix(): file for file in RECIPES.rglob("*.yaml")}


def new_registry() -> Registry:
    return Registry(catalogue(["experiment", "structure", "data", "concern"]), shipped_recipes())


def locate(file: str | Path) -> Path:
    """An experiment file, given as its path, a run folder or the name of a recipe that ships with labrig."""
    path = Path(file).expanduser()
    shipped = shipped_recipes()
    if str(file) in shipped and not path.is_file() and not is_run(path):
        return shipped[str(file)]
    return path / "config.yaml" if len(str(file)) < 255 and is_run(path) else path


def is_experiment(word: str) -> bool:
    """As opposed to a file of weights."""
    if is_sharded_checkpoint(Path(word)):
        return False
    return locate(word).suffix.lower() in (".yaml", ".yml", ".json", ".toml") or os.path.isdir(word)  # noqa: PTH112 - any length
