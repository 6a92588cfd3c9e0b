"""Choosing the code that a run trains with, and saving it."""

import shutil
from pathlib import Path

from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.distributed.group import Group
from experiment.inference.run_code import code_of_checkpoint, unsaved_definitions, with_run_code
from experiment.provenance.code_folder import read_code, save_code
from experiment.provenance.local_files import COPIES_FOLDER
from experiment.provenance.record import MadeFrom
from experiment.provenance.run_code import CURRENT_CODE_ADVICE
from experiment.provenance.start import save_uncommitted_changes
from experiment.run.folder import run_of
from experiment.workflows.train_setup import Setup
from experiment.workflows.train_start import Start


def with_training_code(config: ExperimentConfig, start: Start, group: Group) -> ExperimentConfig:
    """Return the config set up with the version of the user's code, and the hub revisions, to train with.

    By default, resuming a run uses today's code, and repeating a run uses the code that it saved. `--code`
    overrides that. Both keep the run's hub revisions, and they keep its tokenizers unless the user chooses
    `--code current`.
    """
    if not (start.is_resume and (path := start.path)):
        config = with_run_code(config, None)
    elif config.code_choice == "saved":
        config = with_run_code(config, group.run_on_main(lambda: code_of_checkpoint(path)))
    else:
        keeps_tokenizers = config.code_choice is None
        config = config.with_code("current", config.run_code)
        made_from, run = MadeFrom.read(start.checkpoint), run_of(path)
        config.hub.pin(made_from.hub)
        config.local_files.pin(run if keeps_tokenizers else None, made_from)
        if run and keeps_tokenizers:  # Only tokenizers are reported here; resuming reports other changes.
            config.local_files.report(run, MadeFrom(tokenizers=made_from.tokenizers), needs_copies=True)
    if names := unsaved_definitions(config):
        raise InputError(
            f"a run cannot train with both saved code and today's {', '.join(names)}; {CURRENT_CODE_ADVICE}"
        )
    return config


def write_code(run: Path, start: Start, setup: Setup) -> None:
    """Save the user's current code, uncommitted git changes and tokenizers in the run's folder.

    If this run resumes from another run's checkpoint, that run's saved code and tokenizers are copied too.
    """
    assert setup.made_from.code
    folder = save_code(run, setup.made_from.code, setup.sources.contents)
    if not setup.config.saved_code:
        save_uncommitted_changes(folder, setup.config.folder)
    source_run = run_of(start.path) if start.path and not start.run else None
    if source_run and start.is_resume and (source_run / COPIES_FOLDER).is_dir():
        shutil.copytree(source_run / COPIES_FOLDER, run / COPIES_FOLDER, dirs_exist_ok=True)
    setup.config.local_files.save(run, setup.made_from)
    earlier_code = MadeFrom.read(start.checkpoint).code
    if source_run and earlier_code and (copy := read_code(source_run, earlier_code)):
        save_code(run, earlier_code, copy[1])  # The `best` checkpoint copied from that run needs its code.
