"""What is written to a run folder as a run opens and closes."""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from concern.errors import InputError, RunError
from concern.files import atomically, shown, write_text
from experiment.accounts import Accounts, report
from experiment.checkpoint import read_checkpoint
from experiment.console import FILE_ONLY
from experiment.distributed.group import Group
from experiment.monitor import Record
from experiment.provenance import describe_start, save_code
from experiment.recipe import Recipe
from experiment.resume import Start, model_folder, newest_first, run_of
from experiment.run_folder import RunFolder
from experiment.saver import ModelSaver, periodic_name
from experiment.state import RunState

log = logging.getLogger("labrig")


def open_version(recipe: Recipe, version: int | None, stack: ExitStack) -> RunFolder:
    if recipe.setting("fast_dev_run"):
        run = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="labrig-"))))
    else:
        run = RunFolder.create(recipe.home, version)
    stack.callback(run.release)
    return run


def furnish(run: RunFolder, recipe: Recipe, start: Start, state: RunState) -> int:
    """Write what describes the run. Returns how many bytes of metrics.jsonl lead up to where it starts."""
    folder = run.path / state.settings.model_saver.dir_path
    if (before := model_folder(run.path)) != folder and before.is_dir() and before != run.path:
        os.renames(before, folder)
    folder.mkdir(parents=True, exist_ok=True)
    run.clear_partials(folder)
    facts = describe_start(state.device, recipe.path.parent) | {
        "processes": state.group.size,
        "started": now(),
    }
    if start.is_full:
        resumed = {**facts, "from": str(start.path), "step": state.progress.step}
        facts = facts | run.facts | {"resumed": [*run.facts.get("resumed", []), resumed]}
    run.note(**facts | {"status": "running", "pid": os.getpid(), "seed": recipe.seed, "error": None})
    run.note(model_dir=state.settings.model_saver.dir_path, step=state.progress.step)
    write_text(run.path / "config.yaml", state.config)
    save_code(run.path / "code", recipe.document.code, recipe.path.parent)
    if not start.is_full:
        return 0
    assert start.path
    if not start.run:
        inherit(run, run_of(start.path), start.checkpoint["metrics_bytes"], state)
    elif (folder / "final").exists() and not state.course.is_over(state.progress) and not start.skipped:
        (folder / "final").replace(folder / periodic_name(state.progress.epoch, state.progress.step))
    confirm_best(folder / "best", state.settings.model_saver)
    rows = run.path / "metrics.jsonl"
    if (rows.stat().st_size if rows.exists() else 0) < start.checkpoint["metrics_bytes"]:
        log.warning("metrics.jsonl lacks rows from before the checkpoint; it goes on without them")
        return rows.read_bytes().rfind(b"\n") + 1 if rows.exists() else 0
    return start.checkpoint["metrics_bytes"]


def confirm_best(best: Path, saver: ModelSaver) -> None:
    """A record whose checkpoint is lost must not keep a sound one from becoming `best`."""
    with suppress(InputError, KeyError):
        if saver.record.step is None or read_checkpoint(best)["progress"]["step"] == saver.record.step:
            return
    log.warning(f"the best checkpoint so far, of step {saver.record.step}, is gone; `best` starts afresh")
    saver.record = Record()


def inherit(run: RunFolder, source: Path | None, metrics_bytes: int, state: RunState) -> None:
    """A new version that branches from another takes its history, and its `best` if that is from before."""
    saver = state.settings.model_saver
    if source and (source / "metrics.jsonl").is_file():
        with (source / "metrics.jsonl").open("rb") as rows:
            (run.path / "metrics.jsonl").write_bytes(rows.read(metrics_bytes))
    steps = newest_first(source, []) if source else {}
    if best := next((path for path, step in steps.items() if step == saver.record.step), None):
        with atomically(run.path / saver.dir_path / "best") as copy, best.open("rb") as original:
            shutil.copyfileobj(original, copy)


def conclude(accounts: Accounts, **facts: Any) -> None:
    run, state = accounts.run, accounts.state
    run.note(**facts, ended=now(), **accounts.standing())
    report(run)
    if state.updater.outcomes.skipped and state.group.is_first:
        log.warning(f"{state.updater.outcomes.skipped} updates were skipped as not finite")
    why = f", by {facts['stopped_by']}" if facts["status"] == "stopped" else f": {facts['stopped_by']}"
    log.info(f"{facts['status']} at step {state.progress.step}" + why * bool(facts["stopped_by"]))


@contextmanager
def recording_failure(run: RunFolder, group: Group) -> Iterator[None]:
    def record(cause: str) -> None:
        with suppress(OSError):
            run.note(status="failed", error=cause, ended=now())
            report(run)

    def record_anothers(cause: str) -> None:
        log.error(f"the run failed: {cause}", extra=FILE_ONLY)
        record(cause.partition("\n")[0])

    if group.watch:
        group.watch.before_exit = record_anothers
    try:
        yield
    except BaseException as error:
        if group.watch:
            group.watch.yield_to_earlier_failure()
        told = isinstance(error, InputError | RunError | KeyboardInterrupt)
        log.error(f"the run failed: {error!r}", exc_info=not told, extra=FILE_ONLY)
        record(f"{type(error).__name__}: {error}")
        if isinstance(error, OSError) and is_about(run, error):
            reason = f"could not write in {shown(run.path)}: {error.strerror}"
            raise RunError(f"{reason}. The earlier checkpoints are intact.") from None
        raise


def is_about(run: RunFolder, error: OSError) -> bool:
    """Whether the run folder cannot be written, as opposed to some file of the user's code."""
    if isinstance(error.filename, str | Path):
        return Path(error.filename).is_relative_to(run.path)
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
