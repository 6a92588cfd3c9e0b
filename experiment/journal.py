"""What a run records as it goes: metrics.jsonl, output.log, the writers and the progress bar."""

import json
import logging
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic
from typing import Any, Self

from tqdm import tqdm

from concern.imaging.pictures import PictureFolder
from concern.logger import Logger
from concern.meters import PhaseTimer
from concern.tables import format_metrics
from experiment.console import FILE_ONLY, is_interactive, progress_bar
from experiment.monitor import Scores
from experiment.progress import Progress

log = logging.getLogger("labrig")

QUIET_SECONDS = 10  # between plain progress lines
STEP_PHASES = ("data", "forward", "backward", "exchange", "update", "other")


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {
        key: as_json(one)
        if isinstance(one, Mapping)
        else None
        if isinstance(one, float) and not math.isfinite(one)
        else one
        for key, one in values.items()
    }


class LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        pass  # a full disk is reported by the write that matters, not by a traceback for each message


class Journal:
    """`kept` is the bytes of metrics.jsonl that the checkpoint knew; later rows will be made again."""

    def __init__(
        self, folder: Path, settings: Logger, progress: Progress, kept: int, watch: PhaseTimer
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.progress = progress
        self.kept = kept
        self.watch = watch
        self.writers = settings.all_writers()
        self.last_report = (progress.step, dict(watch.seconds))
        self.last_line = -math.inf

    def open(self, total_steps: int | None, backlog: list[logging.LogRecord]) -> Self:
        with ExitStack() as stack:
            handler = LogFile(self.folder / "output.log", encoding="utf-8", errors="backslashreplace")
            handler.setFormatter(
                logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
            )
            for record in backlog:
                handler.handle(record)
            log.addHandler(handler)
            stack.callback(quietly, handler.close)
            stack.callback(log.removeHandler, handler)
            self.metrics = stack.enter_context((self.folder / "metrics.jsonl").open("ab", buffering=0))
            self.metrics.truncate(min(self.kept, self.metrics.tell()))
            for writer in self.writers:
                if hasattr(writer, "open"):
                    writer.open(self.folder, self.progress.step)
                if hasattr(writer, "close"):
                    stack.callback(quietly, writer.close)
            self.total_steps = total_steps
            self.bar = stack.enter_context(progress_bar(total_steps, "", "step", self.progress.step))
            self.closing = stack.pop_all()
        return self

    def close(self) -> None:
        self.closing.close()

    def length(self) -> int:
        """Of the rows so far, for a checkpoint to keep."""
        return os.fstat(self.metrics.fileno()).st_size

    def sync(self) -> None:
        os.fsync(self.metrics.fileno())

    def write(self, split: str, values: Mapping[str, float], checkpoint: str | None = None) -> None:
        place = {"step": self.progress.step, "epoch": self.progress.epoch, "split": split}
        row = json.dumps(as_json(place | ({"checkpoint": checkpoint} if checkpoint else {}) | dict(values)))
        unwritten = row.encode() + b"\n"
        while unwritten:
            unwritten = unwritten[self.metrics.write(unwritten) :]
        for writer in self.writers:
            writer.write_scalars(f"{split}_{checkpoint}" if checkpoint else split, self.progress.step, values)

    def losses(self, values: Mapping[str, float], last: bool) -> None:
        self.write("train", values)
        headline = {
            name: value for name, value in values.items() if name.rpartition("/")[2] in ("loss", "lr")
        }
        self.bar.set_postfix_str(" ".join(f"{k} {v:.3g}" for k, v in headline.items()), refresh=False)
        shown = self.settings.verbose or (
            not is_interactive() and (last or monotonic() - self.last_line > QUIET_SECONDS)
        )
        if shown:
            self.last_line = monotonic()
        log.info(
            f"{self.place()}  {format_metrics(values)}  {self.timing()}", extra=None if shown else FILE_ONLY
        )

    def scores(self, scores: Scores, checkpoint: str | None = None) -> None:
        for name, metrics in scores.items():
            self.write(name, metrics, checkpoint)
            log.info(f"{checkpoint or self.place()}  {name}: {format_metrics(metrics)}")

    def pictures(self, albums: Mapping[str, PictureFolder]) -> None:
        for split, album in albums.items():
            album.log_texts()
            for file in album.files:
                for writer in self.writers:
                    if hasattr(writer, "write_picture"):
                        writer.write_picture(split, self.progress.step, file)

    def place(self) -> str:
        return (
            f"step {self.progress.step}"
            + f"/{self.total_steps}" * bool(self.total_steps)
            + f"  epoch {self.progress.epoch}"
        )

    def timing(self) -> str:
        """Since the last report. Times stay out of metrics.jsonl, so that a repeated run repeats it."""
        (step, before), now = self.last_report, dict(self.watch.seconds)
        self.last_report = (self.progress.step, now)
        spent = {phase: seconds - before.get(phase, 0) for phase, seconds in now.items()}
        steps, seconds = (
            max(self.progress.step - step, 1),
            max(sum(spent.get(phase, 0) for phase in STEP_PHASES), 1e-9),
        )
        text = f"{steps / seconds:.3g} steps/s  waiting for data {spent.get('data', 0) / seconds:.0%}"
        if self.total_steps:
            text += (
                f"  {tqdm.format_interval((self.total_steps - self.progress.step) * seconds / steps)} left"
            )
        if self.settings.verbose:
            text += "  ms per step: " + ", ".join(
                f"{phase} {1000 * one / steps:.2f}" for phase, one in spent.items()
            )
        return text


class Bystander(Journal):
    """The journal of a process other than the first: it writes nothing."""

    def open(self, total_steps: int | None, backlog: list[logging.LogRecord]) -> Self:
        self.total_steps, self.bar, self.closing = total_steps, progress_bar(None, "", ""), ExitStack()
        return self

    def length(self) -> int:
        return 0

    def write(self, split: str, values: Mapping[str, float], checkpoint: str | None = None) -> None:
        pass

    def pictures(self, albums: Mapping[str, PictureFolder]) -> None:
        pass


def quietly(close: Any) -> None:
    """Closing flushes, and on a full disk that would hide the error that ended the run."""
    with suppress(OSError):
        close()
