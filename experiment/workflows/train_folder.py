"""Opening the run folder, and writing what it must hold before the first step."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from concern.errors import InputError
from concern.files import PARTIAL_SUFFIX, atomically, write_text
from experiment.checkpoints.file import newest_first, periodic_name, read_checkpoint
from experiment.checkpoints.settings import ModelSaver
from experiment.distributed.group import Group
from experiment.recipe import Recipe
from experiment.reporting.status import now
from experiment.run.folder import RunFolder, model_folder, run_of
from experiment.run.metrics import METRICS_FILE
from experiment.run.provenance import describe_start, save_code
from experiment.run.scores import BestScore
from experiment.workflows.train_setup import Setup
from experiment.workflows.train_start import Start

log = logging.getLogger("labrig")


@contextmanager
def open_folder(
    recipe: Recipe, start: Start, group: Group, is_finished: bool, stack: ExitStack
) -> Iterator[RunFolder]:
    """The folder that is resumed, or a new one. If the block fails, a new one is removed again."""
    version = recipe.setting("version")
    if not is_finished and would_rewind(start):
        start.run = version = None
    run = start.run or group.run_on_main(lambda: create_folder(recipe, version, stack))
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
    info = start.run.info
    return info.get("status") == "finished" and info["step"] > start.checkpoint["progress"]["step"]


def create_folder(recipe: Recipe, version: int | None, stack: ExitStack) -> RunFolder:
    if recipe.setting("fast_dev_run"):
        run = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="labrig-"))))
    else:
        run = RunFolder.create(recipe.home, version)
    stack.callback(run.release)
    return run


def write_start(run: RunFolder, start: Start, setup: Setup) -> None:
    """Write what describes the run, and bring its history to where the run starts."""
    saver = setup.settings.model_saver
    if setup.group.is_main:
        prepare_model_folder(run.path, run.path / saver.dir_path)
        describe(run, start, setup)
        if start.is_resume:
            continue_history(run, start, setup)
        truncate_metrics(run, start.checkpoint["metrics_bytes"] if start.is_resume else 0)
    saver.best = setup.group.run_on_main(lambda: saver.best)  # `confirm_best` may have dropped it


def prepare_model_folder(run: Path, folder: Path) -> None:
    before = model_folder(run)
    if before not in (folder, run) and before.is_dir():  # `dir_path` has changed
        os.renames(before, folder)
    folder.mkdir(parents=True, exist_ok=True)
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):  # left by a kill during a save
        partial.unlink()


def describe(run: RunFolder, start: Start, setup: Setup) -> None:
    recipe, step = setup.recipe, setup.progress.step
    info = describe_start(setup.device, recipe.folder) | {"processes": setup.group.size, "started": now()}
    if start.is_resume:
        resumed = {**info, "from": str(start.path), "step": step}
        info = info | run.info | {"resumed": [*run.info.get("resumed", []), resumed]}
    info |= {"status": "running", "pid": os.getpid(), "seed": recipe.seed, "error": None}
    run.update_info(**info | {"model_dir": setup.settings.model_saver.dir_path, "step": step})
    write_text(run.path / "config.yaml", recipe.yaml())
    save_code(run.path / "code", recipe.code, recipe.folder)


def continue_history(run: RunFolder, start: Start, setup: Setup) -> None:
    assert start.path
    saver, progress = setup.settings.model_saver, setup.progress
    folder = run.path / saver.dir_path
    if not start.run:
        if source := run_of(start.path):
            copy_history(source, run.path, start.checkpoint["metrics_bytes"], saver)
    elif (folder / "final").exists() and not setup.length.is_over(progress) and not start.skipped:
        (folder / "final").replace(folder / periodic_name(progress.epoch, progress.step))
    confirm_best(folder / "best", saver)


def copy_history(source: Path, run: Path, metrics_bytes: int, saver: ModelSaver) -> None:
    """A new version that branches from another takes its rows, and its `best` if that is from before."""
    if (source / METRICS_FILE).is_file():
        with (source / METRICS_FILE).open("rb") as rows:
            (run / METRICS_FILE).write_bytes(rows.read(metrics_bytes))
    for path, step in newest_first(model_folder(source)).items():
        if step == saver.best.step:
            with atomically(run / saver.dir_path / "best") as copy, path.open("rb") as original:
                shutil.copyfileobj(original, copy)
            break


def confirm_best(best: Path, saver: ModelSaver) -> None:
    """A best score whose checkpoint is lost must not keep a sound one from becoming `best`."""
    with suppress(InputError, KeyError):
        if saver.best.step is None or read_checkpoint(best)["progress"]["step"] == saver.best.step:
            return
    log.warning(f"the best checkpoint so far, of step {saver.best.step}, is gone; `best` starts afresh")
    saver.best = BestScore()


def truncate_metrics(run: RunFolder, size: int) -> None:
    """Drop the rows that came after the checkpoint, since they will be made again."""
    with (run.path / METRICS_FILE).open("a+b") as file:
        if run.metrics_size() < size:
            log.warning("metrics.jsonl lacks rows from before the checkpoint; it goes on without them")
            file.seek(0)
            size = file.read().rfind(b"\n") + 1
        file.truncate(size)
