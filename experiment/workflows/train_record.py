"""Choosing the code that a run trains with, and saving it."""

from pathlib import Path

from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.distributed.group import Group
from experiment.inference.run_code import code_of_checkpoint, unsaved_definitions, with_run_code
from experiment.provenance.code_folder import read_code, save_code
from experiment.provenance.record import MadeFrom
from experiment.provenance.run_code import CURRENT_CODE_ADVICE
from experiment.provenance.start import save_uncommitted_changes
from experiment.run.folder import run_of
from experiment.workflows.train_setup import Setup
from experiment.workflows.train_start import Start


def with_training_code(config: ExperimentConfig, start: Start, group: Group) -> ExperimentConfig:
    """Return the experiment with the code and the hub revisions to train with.

    A resume takes today's code, and a repeat of a run takes the code that the run saved, unless the user
    chooses otherwise. Both keep the run's hub revisions.
    """
    if not (start.is_resume and (path := start.path)):
        config = with_run_code(config, None)
    elif config.code_choice == "saved":
        config = with_run_code(config, group.run_on_main(lambda: code_of_checkpoint(path)))
    else:
        config = config.with_code("current", config.run_code)
        config.hub.pin(MadeFrom.read(start.checkpoint).hub)
    if names := unsaved_definitions(config):
        raise InputError(
            f"a run cannot train with both saved code and today's {', '.join(names)}; {CURRENT_CODE_ADVICE}"
        )
    return config


def write_code(run: Path, start: Start, setup: Setup) -> None:
    """Save this start's code in the run, and that of the resumed checkpoint if it lies in another run."""
    assert setup.made_from.code
    folder = save_code(run, setup.made_from.code, setup.sources.contents)
    if not setup.config.saved_code:
        save_uncommitted_changes(folder, setup.config.folder)
    source_run = run_of(start.path) if start.path and not start.run else None
    earlier_code = MadeFrom.read(start.checkpoint).code
    if source_run and earlier_code and (copy := read_code(source_run, earlier_code)):
        save_code(run, earlier_code, copy[1])  # The copy of `best` needs it.
