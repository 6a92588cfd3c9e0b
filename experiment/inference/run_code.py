"""Making an experiment run the version of the user's code that a checkpoint was trained with."""

import logging
import sys
from pathlib import Path

from concern.config.saved_code import is_saved_module
from concern.errors import InputError
from concern.files import display_path
from experiment.checkpoints.file import read_checkpoint
from experiment.config import ExperimentConfig
from experiment.inference.exported import EXPORT_SUFFIXES
from experiment.provenance.libraries import library_versions
from experiment.provenance.record import MadeFrom, records_of
from experiment.provenance.run_code import CURRENT_CODE_ADVICE, RunCode
from experiment.provenance.sources import definitions_in
from experiment.run.folder import run_of

log = logging.getLogger("labrig")


def code_of_checkpoint(path: Path) -> RunCode | None:
    """Return the user's code that the checkpoint at `path` was trained with, or None outside a run folder.

    The code can change each time that a run is resumed. A plain weights file does not record its code, so the
    code of the run's latest launch is assumed.
    """
    run = run_of(path)
    if run is None:
        return None
    checkpoint = {} if path.suffix.lower() in EXPORT_SUFFIXES else read_checkpoint(path, lazily=True)
    return RunCode.find(run, MadeFrom.read(checkpoint) if "config" in checkpoint else records_of(run)[-1])


def with_run_code(config: ExperimentConfig, run_code: RunCode | None) -> ExperimentConfig:
    """Return the config set up to use a run's code and hub revisions, and log what has changed since the run.

    If `run_code` is None, the run is the one that the config was read from, if any. Today's code is used
    instead if the user chose `--code current`, or if the run belongs to another experiment and the user made
    no choice.
    """
    run_code = run_code or config.run_code
    if run_code is None:
        return config
    choice = config.code_choice
    if choice is None and not is_run_of(config, run_code.run):
        require_choice(config, run_code)
        config = config.with_code("current", run_code)
        config.local_files.report(run_code.run, run_code.made_from, needs_copies=False)
        return config
    if choice != "current":
        run_code.require_copy()
    config = config.with_code(choice, run_code)
    config.local_files.report(run_code.run, run_code.made_from, needs_copies=choice != "current")
    if run_code.edited:
        log_edits(config, run_code)
    libraries = run_code.made_from.libraries or {}
    if changes := MadeFrom(libraries=library_versions(libraries)).changes_since(run_code.made_from):
        log.info("\n  ".join(["libraries have changed since the run was trained:", *changes]))
    return config


def is_run_of(config: ExperimentConfig, run: Path) -> bool:
    """Return whether the user named this run as the experiment, or it is one of the experiment's own runs."""
    named_runs = [source_run.resolve() for source_run in config.runs.source_runs]
    return run.resolve() in named_runs or run.parent.resolve() == config.searched_home.resolve()


def require_choice(config: ExperimentConfig, run_code: RunCode) -> None:
    """Raise InputError if weights from another experiment's run were trained with code unlike today's.

    The user must then choose which code to run. Weights may come from anyone, so the code that was saved with
    them is never run unless the user asks for that.
    """
    if names := MadeFrom(code=config.sources().record()).edited_files(run_code.made_from):
        raise InputError(
            f"{display_path(run_code.run)} was trained with different code in {', '.join(names)}; to run the "
            f"code that it saved, name that run instead of {config.title}; {CURRENT_CODE_ADVICE}"
        )


def log_edits(config: ExperimentConfig, run_code: RunCode) -> None:
    """Warn that files were edited since the run, and say which version of them the experiment runs."""
    if config.saved_code is None:
        log.warning(
            f"{run_code.describe_edits()}; today's code is used, so results may differ from the run's"
        )
        return
    log.warning(f"{run_code.describe_edits()}; the run's saved code is used; {CURRENT_CODE_ADVICE}")
    if names := unsaved_definitions(config):
        log.warning(f"today's code is used for {', '.join(names)}, which the run's saved code cannot supply")


def unsaved_definitions(config: ExperimentConfig) -> list[str]:
    """Return the names of the classes and functions that use today's edited code although saved code is used.

    The run's saved code cannot supply them, because they were written after the run was trained, or were
    passed to the experiment as Python objects.
    """
    if not (config.saved_code and config.run_code):
        return []
    names = []
    for definition in definitions_in(config.document.plan):
        file = getattr(sys.modules.get(definition.__module__), "__file__", None)
        if not file or is_saved_module(definition.__module__):
            continue
        if config.saved_code.name_of(Path(file)) in config.run_code.edited:
            names.append(definition.__name__)
    return names
