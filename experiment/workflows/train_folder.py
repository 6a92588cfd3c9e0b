"""Opening the run folder, and writing what it must hold before the first step."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import PARTIAL_SUFFIX, atomically, shown, write_text
from experiment.checkpoints.file import newest_first, periodic_name, read_checkpoint
from experiment.checkpoints.folders import copy_checkpoint, move_checkpoint, remove_checkpoint
from experiment.checkpoints.settings import ModelSaver
from experiment.config import ExperimentConfig
from experiment.distributed.group import Group
from experiment.reporting.status import now
from experiment.run.folder import RunFolder, model_folder, run_of
from experiment.run.info import INFO_FILE, inspect_info
from experiment.run.metrics import METRICS_FILE, Row, history_until, read_lines
from experiment.run.provenance import describe_start, save_code
from experiment.run.scores import BestScore
from experiment.workflows.train_setup import Setup
from experiment.workflows.train_start import Start

log = logging.getLogger("labrig")


@contextmanager
def open_folder(
    config: ExperimentConfig, start: Start, group: Group, is_finished: bool, stack: ExitStack
) -> Iterator[RunFolder]:
    """The folder that is resumed, or a new one. If the block fails, a new one is removed again."""
    version = config.settings.version
    if not is_finished and would_rewind(start):
        start.run = version = None
    run = start.run or group.run_on_main(lambda: create_folder(config, version, stack))
    if group.watchdog:
        group.watchdog.before_exit = lambda cause: run.discard_if_new()
    try:
        yield run
    except BaseException:
        run.discard_if_new()
        raise


def would_rewind(start: Start) -> bool:
    """Whether going on in the same folder would overwrite a finished run, as when it kept only `best`."""
    if not (start.run and start.is_resume) or start.skipped:
        return False
    assert start.path
    status = start.run.info.get("status")
    may_have_finished = status == "finished" or (status is None and start.path.name == "best")
    steps = [start.run.info.get("step", 0), *(row["step"] for _, row in read_lines(start.run.path) if row)]
    return may_have_finished and max(steps) > start.checkpoint["progress"]["step"]


def create_folder(config: ExperimentConfig, version: int | None, stack: ExitStack) -> RunFolder:
    if config.settings.fast_dev_run:
        run = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="labrig-"))))
    else:
        run = RunFolder.create(config.home, version)
    stack.callback(run.release)
    return run


def write_start(run: RunFolder, start: Start, setup: Setup) -> None:
    """Write what describes the run, and bring its history to where the run starts."""
    saver = setup.settings.model_saver
    if setup.group.is_main:
        prepare_model_folder(run.path, saver.dir_path)
        keep_damaged_info(run.path)
        describe(run, start, setup)
        if start.is_resume:
            continue_history(run, start, setup)
        write_history(run, start)
    saver.best = setup.group.run_on_main(lambda: saver.best)  # `confirm_best` may have dropped it


def prepare_model_folder(run: Path, dir_path: str) -> None:
    before, folder = model_folder(run, dir_path), run / dir_path
    if before not in (folder, run) and before.is_dir():  # `dir_path` has changed
        os.renames(before, folder)
    folder.mkdir(parents=True, exist_ok=True)
    for unfinished in folder.glob(f".*{PARTIAL_SUFFIX}"):  # left by a kill during a save
        remove_checkpoint(unfinished)


def keep_damaged_info(run: Path) -> None:
    file, (_, problem) = run / INFO_FILE, inspect_info(run)
    if problem and file.is_file():
        copy = shutil.copyfile(file, run / f"{INFO_FILE}.damaged")
        log.warning(f"{shown(file)} {problem}; it is written anew, and the old one is kept as {copy.name}")


def describe(run: RunFolder, start: Start, setup: Setup) -> None:
    config, step = setup.config, setup.progress.step
    info = describe_start(setup.device, config.folder) | {"processes": setup.group.size, "started": now()}
    if start.is_resume:
        resumed = {**info, "from": str(start.path), "step": step}
        info = info | run.info | {"resumed": [*run.info.get("resumed", []), resumed]}
    info |= {"status": "running", "pid": os.getpid(), "seed": config.seed, "error": None}
    run.update_info(**info | {"model_dir": setup.settings.model_saver.dir_path, "step": step})
    write_text(run.path / "config.yaml", config.yaml())
    save_code(run.path / "code", config.code, config.folder)


def continue_history(run: RunFolder, start: Start, setup: Setup) -> None:
    assert start.path
    saver, progress = setup.settings.model_saver, setup.progress
    folder = run.path / saver.dir_path
    if not start.run:
        if source := run_of(start.path):
            copy_best(source, run.path, saver)
    elif (folder / "final").exists() and not setup.length.is_over(progress) and not start.skipped:
        move_checkpoint(folder / "final", folder / periodic_name(progress.epoch, progress.step))
    confirm_best(folder / "best", saver)


def copy_best(source: Path, run: Path, saver: ModelSaver) -> None:
    """A new version that branches from another takes its `best`, if that is from before."""
    for path, step in newest_first(model_folder(source, saver.dir_path)).items():
        if step == saver.best.step:
            copy_checkpoint(path, run / saver.dir_path / "best")
            break


def confirm_best(best: Path, saver: ModelSaver) -> None:
    """A best score whose checkpoint is lost must not keep a sound one from becoming `best`."""
    with suppress(InputError, KeyError):
        if (
            saver.best.step is None
            or read_checkpoint(best, lazily=True, checks=True)["progress"]["step"] == saver.best.step
        ):
            return
    log.warning(f"the best checkpoint so far, of step {saver.best.step}, is gone; `best` starts afresh")
    saver.best = BestScore()


def write_history(run: RunFolder, start: Start) -> None:
    """Keep the rows from before the checkpoint, since the later ones will be made again."""
    history = b""
    if start.is_resume and start.path and (source := start.run.path if start.run else run_of(start.path)):
        is_earlier = partial(was_logged_before, start.checkpoint)
        history = history_until(source, is_earlier, start.checkpoint["metrics_bytes"])
    with atomically(run.path / METRICS_FILE) as file:
        file.write(history)


def was_logged_before(checkpoint: dict[str, Any], row: Row) -> bool:
    """A row is judged by what it says, since its place in the file may have been changed."""
    progress = checkpoint["progress"]
    if row["step"] != progress["step"]:
        return row["step"] < progress["step"]
    if row["split"] == "train":
        return not checkpoint["updater"]["tally"]["sums"]  # no value was waiting to be logged
    return "checkpoint" not in row and progress["validated"] == row["step"]
