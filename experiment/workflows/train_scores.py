"""Resetting a resumed run's best scores if its code or validation data has changed since the checkpoint."""

import ast
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from concern.files import display_path
from experiment.checkpoints.folders import copy_checkpoint, move_checkpoint
from experiment.optim.named_schedulers import PlateauScheduler
from experiment.provenance.code_folder import read_code
from experiment.provenance.record import MadeFrom
from experiment.run.differences import changed_settings
from experiment.run.scores import BestScore, PlateauCounter, Scores
from experiment.workflows.train_setup import Setup
from experiment.workflows.train_start import Start

log = logging.getLogger("labrig")

SAMPLE_KEYS = ("dataset", "collect_fn", "sampler", "batch_sampler")  # These decide what a loader gives.
LOSS_SETTINGS = ("structure.builder.loss.",)
MEASURING_SETTINGS = ("structure.measurer.", "structure.representer.")


def reason_to_forget(metric: str | None, start: Start, setup: Setup) -> str | None:
    """Return why a resumed checkpoint's scores cannot be compared with new ones, or None if they can.

    `metric` has the form `loader/metric`. The reason is a phrase such as "net.py changed". It names a change
    in the code, in that loader's data, or in the settings that compute the metric.
    """
    if metric is None:
        return None
    if edited_files := files_with_other_code(start, setup):
        return f"{', '.join(edited_files)} changed"
    for loader in setup.config.settings.validation.data_loaders:
        if not metric.startswith(f"{loader}/"):
            continue
        if f"validation.{loader}" in setup.data.changes:
            return f"the data of validation.{loader} changed"
        # Settings are compared too: the data's hash ignores its transforms, and some data has no hash.
        prefixes = tuple(f"validation.data_loaders.{loader}.{key}." for key in SAMPLE_KEYS)
        prefixes += LOSS_SETTINGS if metric == f"{loader}/loss" else MEASURING_SETTINGS
        for path in changed_settings(start.checkpoint["config"], setup.config.yaml()):
            if f"{path}.".startswith(prefixes):
                return f"`{path}` changed"
    return None


def files_with_other_code(start: Start, setup: Setup) -> list[str]:
    """Return the names of the user's Python files that were edited since the resumed checkpoint was saved.

    Edits to comments and formatting alone are ignored, if the run still has its copy to compare with.
    """
    earlier = MadeFrom.read(start.checkpoint).with_code_of(start.source_run)
    names = setup.made_from.edited_files(earlier)
    if names and earlier.code and start.source_run and (copy := read_code(start.source_run, earlier.code)):
        _, old_contents = copy
        return [name for name in names if not is_same_code(old_contents[name], setup.sources.contents[name])]
    return names


def is_same_code(old_source: bytes, new_source: bytes) -> bool:
    """Return whether two Python sources both parse, and differ at most in comments and formatting."""
    try:
        return ast.dump(ast.parse(old_source)) == ast.dump(ast.parse(new_source))
    except (SyntaxError, ValueError, RecursionError):  # A notebook's methods are saved still indented.
        return False


def comparable_scores(start: Start, setup: Setup) -> Scores:
    """Return a resumed run's last scores, for each loader that is still there and is measured as it was."""
    loaders = setup.validation.feeds if setup.validation else {}
    return {
        loader: scores
        for loader, scores in setup.progress.scores.items()
        if loader in loaders and not reason_to_forget(f"{loader}/", start, setup)
    }


def forget_plateaus(hooks: Iterable[Any], start: Start, setup: Setup) -> None:
    """On a resume, reset early stopping and plateau schedulers whose old scores are no longer comparable.

    A learning rate that has already been lowered is not raised again.
    """
    for hook in hooks:
        if isinstance(hook, PlateauCounter) and (reason := reason_to_forget(hook.best.metric, start, setup)):
            hook.best = BestScore(hook.best.metric, hook.best.mode)
            log.info(f"{type(hook).__name__} forgets its best score, since {reason}")
        elif isinstance(hook, PlateauScheduler) and (
            reason := reason_to_forget(hook.record["metric"], start, setup)
        ):
            hook.forget_scores()
            log.info(f"{hook.name} forgets its best score, since {reason}")


def set_best_aside(best: Path, start: Start, setup: Setup) -> None:
    """On a resume, reset the best score and rename the checkpoint `best`, if new scores are not comparable.

    That is so if the code, the validation data or the metric's settings have changed. The checkpoint is kept
    as `best_of_step_N`. Left as `best`, it could also make the final evaluation run old weights with new
    code.
    """
    saver = setup.settings.model_saver
    if saver.best.step is None or not (reason := reason_to_forget(saver.best.metric, start, setup)):
        return
    earlier_best = best.with_name(f"best_of_step_{saver.best.step}")
    # The checkpoint that the run resumes from stays, in case the run is killed before its next save.
    copy_or_move = copy_checkpoint if best == start.path else move_checkpoint
    copy_or_move(best, earlier_best)
    log.warning(
        f"`best` starts afresh, since {reason}; the earlier one, with {saver.best.metric} "
        f"{saver.best.value:.4g}, is kept as {display_path(earlier_best)}"
    )
    saver.best = BestScore(saver.best.metric, saver.best.mode)
