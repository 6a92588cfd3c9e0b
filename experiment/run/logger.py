"""What a run logs as it goes: metrics.jsonl, output.log, the writers and the progress bar."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

from tqdm import tqdm

from concern.imaging.pictures import PictureFolder
from concern.meters import PhaseTimer
from concern.roles import Writer
from concern.tables import format_metrics
from experiment.run.console import FILE_ONLY, is_interactive, progress_bar
from experiment.run.metrics import METRICS_FILE, as_json
from experiment.run.progress import Progress
from experiment.run.scores import Scores

log = logging.getLogger("labrig")

QUIET_SECONDS = 10  # between plain progress lines
STEP_PHASES = ("data", "forward", "backward", "exchange", "update", "other")


class RunLogger:
    """Writes files only inside `writing_to`, which the main process alone enters."""

    def __init__(self, progress: Progress, total_steps: int | None, timer: PhaseTimer, verbose: bool) -> None:
        self.progress = progress
        self.total_steps = total_steps
        self.timer = timer
        self.verbose = verbose
        self.bar = progress_bar(total_steps, "", "step", progress.step)
        self.metrics_file: Any = None
        self.writers: list[Writer] = []  # those that are open
        self.last_timing: tuple[int, dict[str, float]] = (progress.step, {})
        self.last_line = -math.inf

    @contextmanager
    def writing_to(
        self, folder: Path, writers: Sequence[Writer], earlier_messages: list[logging.LogRecord]
    ) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(logging_to(folder / "output.log", earlier_messages))
            self.metrics_file = stack.enter_context((folder / METRICS_FILE).open("ab", buffering=0))
            for writer in writers:
                if hasattr(writer, "open"):
                    writer.open(folder, self.progress.step)
                if hasattr(writer, "close"):
                    stack.callback(close_quietly, writer.close)
                self.writers.append(writer)
            yield

    def fail_writers(self) -> None:
        for writer in self.writers:
            if hasattr(writer, "fail"):
                close_quietly(writer.fail)

    def log_training(self, values: Mapping[str, float], is_last: bool) -> None:
        self.write_row("train", values)
        headline = [
            f"{name} {value:.3g}" for name, value in values.items() if name.split("/")[-1] in ("loss", "lr")
        ]
        self.bar.set_postfix_str(" ".join(headline), refresh=False)
        line = f"{self.position()}  {format_metrics(values)}  {self.timing()}"
        is_line_due = is_last or monotonic() - self.last_line > QUIET_SECONDS
        if self.verbose or (is_line_due and not is_interactive()):
            self.last_line = monotonic()
            log.info(line)
        else:
            log.info(line, extra=FILE_ONLY)

    def log_scores(self, scores: Scores, checkpoint: str | None = None) -> None:
        for name, metrics in scores.items():
            self.write_row(name, metrics, checkpoint)
            log.info(f"{checkpoint or self.position()}  {name}: {format_metrics(metrics)}")

    def log_pictures(self, picture_folders: Mapping[str, PictureFolder]) -> None:
        for split, saved_pictures in picture_folders.items():
            saved_pictures.log_texts()
            for file in saved_pictures.files:
                for writer in self.writers:
                    if hasattr(writer, "write_picture"):
                        writer.write_picture(split, self.progress.step, file)

    def write_row(self, split: str, values: Mapping[str, float], checkpoint: str | None = None) -> None:
        if self.metrics_file is None:
            return
        row = {"step": self.progress.step, "epoch": self.progress.epoch, "split": split}
        if checkpoint:
            row["checkpoint"] = checkpoint
        unwritten = json.dumps(as_json(row | dict(values))).encode() + b"\n"
        while unwritten:  # an unbuffered write may take only a part
            unwritten = unwritten[self.metrics_file.write(unwritten) :]
        for writer in self.writers:
            writer.write_scalars(f"{split}_{checkpoint}" if checkpoint else split, self.progress.step, values)

    def position(self) -> str:
        total = f"/{self.total_steps}" if self.total_steps else ""
        return f"step {self.progress.step}{total}  epoch {self.progress.epoch}"

    def timing(self) -> str:
        """Since the last call. Times stay out of metrics.jsonl, so that a repeated run repeats that file."""
        last_step, before = self.last_timing
        self.last_timing = (self.progress.step, dict(self.timer.seconds))
        spent = {phase: seconds - before.get(phase, 0) for phase, seconds in self.timer.seconds.items()}
        steps = max(self.progress.step - last_step, 1)
        seconds = max(sum(spent.get(phase, 0) for phase in STEP_PHASES), 1e-9)
        text = f"{steps / seconds:.3g} steps/s  waiting for data {spent.get('data', 0) / seconds:.0%}"
        if self.total_steps:
            steps_left = self.total_steps - self.progress.step
            text += f"  {tqdm.format_interval(steps_left * seconds / steps)} left"
        if self.verbose:
            phases = [f"{phase} {1000 * total / steps:.2f}" for phase, total in spent.items()]
            text += f"  ms per step: {', '.join(phases)}"
        return text

    def close(self) -> None:
        self.bar.close()


class LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        pass  # a full disk is reported by the write that matters, not by a traceback for each message


@contextmanager
def logging_to(file: Path, earlier_messages: list[logging.LogRecord]) -> Iterator[None]:
    handler = LogFile(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for record in earlier_messages:
        handler.handle(record)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        close_quietly(handler.close)


def close_quietly(close: Callable[[], Any]) -> None:
    """Closing flushes, and on a full disk that would hide the error that ended the run."""
    with suppress(OSError):
        close()
