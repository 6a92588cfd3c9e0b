"""Deciding what a run starts from, and in which folder."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import shown
from concern.state_dicts import InvalidCheckpoint
from experiment.checkpoint import read_checkpoint
from experiment.recipe import Recipe
from experiment.run_folder import RunFolder, is_run, read_facts, versions
from experiment.saver import periodic_checkpoints

log = logging.getLogger("labrig")


@dataclass
class Start:
    run: RunFolder | None = None  # to continue in; otherwise a new version is opened
    path: Path | None = None
    checkpoint: dict[str, Any] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        """As opposed to nothing, or a bare state dict."""
        return "progress" in self.checkpoint


def model_folder(run: Path) -> Path:
    return run / read_facts(run).get("model_dir", "model")


def run_of(checkpoint: Path) -> Path | None:
    return next(filter(is_run, checkpoint.parents), None)


def chosen_run(recipe: Recipe) -> Path | None:
    """The run that `auto` means: the version asked for, the one whose config.yaml this is, or the newest."""
    runs, version = versions(recipe.home), recipe.setting("version")
    if version is not None:
        return runs.get(version)
    if recipe.own_run and recipe.own_run.parent.name == recipe.home.name:
        return recipe.own_run
    return runs[max(runs)] if runs else None


def newest_first(run: Path, skipped: list[str]) -> dict[Path, int]:
    """A run's checkpoints with their steps."""
    folder = model_folder(run)
    steps = {}
    for name in ("final", "best"):
        try:
            if (folder / name).exists():
                steps[folder / name] = read_checkpoint(folder / name, lazily=True)["progress"]["step"]
        except (InvalidCheckpoint, KeyError):
            skipped.append(f"{shown(folder / name)} is truncated, damaged or not a checkpoint")
    steps |= periodic_checkpoints(folder)
    return dict(sorted(steps.items(), key=lambda item: (-item[1], item[0].name != "final")))


def find_start(recipe: Recipe, stack: ExitStack) -> Start:
    resume = recipe.setting("train", "checkpoint", "resume")
    if resume is None:
        return Start()
    if resume != "auto" and not is_run(resume):
        return start_at(resume, recipe, stack)
    run = chosen_run(recipe) if resume == "auto" else resume
    if run is None:
        log.info(f"no run to resume in {shown(recipe.home)}; starting afresh")
        return Start()
    start = Start(None if recipe.setting("fast_dev_run") else claim(run, stack))
    for path in newest_first(run, start.skipped):
        try:
            start.path, start.checkpoint = path, read_checkpoint(path)
            break
        except InvalidCheckpoint as damage:
            start.skipped.append(str(damage))
    if start.skipped and not start.checkpoint:
        advice = "Nothing was changed. Restore one, or leave out --resume to start a new version."
        raise InputError(
            "\n  ".join([f"no checkpoint of {shown(run)} opens:", *start.skipped]) + f"\n{advice}"
        )
    for reason in start.skipped:
        log.warning(f"skipped a checkpoint: {reason}")
    if not start.checkpoint:
        log.info(f"{shown(run)} has no checkpoint; starting afresh")
        return Start(None if read_facts(run).get("status") == "finished" else start.run)
    return start


def start_at(path: Path, recipe: Recipe, stack: ExitStack) -> Start:
    """Only a run's newest checkpoint goes on in that run's folder, so later work is never overwritten."""
    start = Start(None, path, read_checkpoint(path))
    run = run_of(path)
    if not (start.is_full and run) or recipe.setting("fast_dev_run"):
        return start
    named = run == recipe.own_run or run.parent.resolve() == recipe.home.resolve()
    if named and recipe.setting("version") in (
        None,
        *(n for n, one in versions(run.parent).items() if one == run),
    ):
        steps = newest_first(run, [])
        if path in steps and steps[path] == max(steps.values()):
            start.run = claim(run, stack)
    return start


def claim(run: Path, stack: ExitStack) -> RunFolder:
    folder = RunFolder(run)
    stack.callback(folder.release)
    return folder
