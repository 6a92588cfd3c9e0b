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
from concern.masking import mask
from concern.meters import PhaseTimer
from concern.roles import Writer
from concern.tables import format_metrics
from experiment.run.console import FILE_ONLY, is_interactive, progress_bar
from experiment.run.metrics import METRICS_FILE, as_json
from experiment.run.progress import Progress
from experiment.run.scores import Scores

log = logging.getLogger("labrig")

QUIET_SECONDS = 10  # Where there is no progress bar, progress lines are at least this far apart.
STEP_PHASES = ("data", "forward", "backward", "exchange", "update", "other")


class RunLogger:
    """Sends a run's values to metrics.jsonl, output.log, the writers and the terminal.

    It writes files only inside `writing_to`, which only the main process enters. With `compiles`, the
    progress bar says during the first step that the model is being compiled.
    """

    def __init__(
        self, progress: Progress, total_steps: int | None, timer: PhaseTimer, verbose: bool, compiles: bool
    ) -> None:
        self.progress = progress
        self.total_steps = total_steps
        self.timer = timer
        self.verbose = verbose
        self.first_step = progress.step + 1
        self.bar = progress_bar(total_steps, "compiling" if compiles else "", "step", progress.step)
        self.metrics_file: Any = None
        self.open_writers: list[Writer] = []
        self.last_timing: tuple[int, dict[str, float]] = (progress.step, {})
        self.timing_after_first_step = self.last_timing
        self.last_line_time = -math.inf

    @contextmanager
    def writing_to(
        self, folder: Path, writers: Sequence[Writer], earlier_messages: list[logging.LogRecord]
    ) -> Iterator[None]:
        """Inside the block, log into the run folder's files and to the writers, which are opened and closed.

        output.log first gets the `earlier_messages`, which were logged before the folder existed.
        """
        with ExitStack() as stack:
            stack.enter_context(logging_to(folder / "output.log", earlier_messages))
            self.metrics_file = stack.enter_context((folder / METRICS_FILE).open("ab", buffering=0))
            for writer in writers:
                if hasattr(writer, "open"):
                    writer.open(folder, self.progress.step)
                if hasattr(writer, "close"):
                    stack.callback(close_quietly, writer.close)
                self.open_writers.append(writer)
            yield

    def count_step(self) -> None:
        """Advance the progress bar by a step. After the first step, start to measure the speed afresh.

        The first step compiles the model and starts the workers, so it says nothing about the time left.
        """
        if self.progress.step != self.first_step:
            self.bar.update()
            return
        self.bar.close()
        self.bar = progress_bar(self.total_steps, "", "step", self.progress.step)
        self.timing_after_first_step = (self.progress.step, dict(self.timer.seconds))

    def fail_writers(self) -> None:
        """Call `fail` on each open writer that has it, so that a tracker can mark the run as failed."""
        for writer in self.open_writers:
            if hasattr(writer, "fail"):
                close_quietly(writer.fail)

    def log_training(self, values: Mapping[str, float], is_last: bool) -> None:
        """Write a row of training values, and show them on the progress bar and in a line of the log.

        The line always goes to output.log. With `verbose` it is printed too. Otherwise it is printed only if
        there is no progress bar: at most every QUIET_SECONDS, and for the run's last row (`is_last`).
        """
        self.write_row("train", values)
        headline = [
            f"{name} {value:.3g}" for name, value in values.items() if name.split("/")[-1] in ("loss", "lr")
        ]
        self.bar.set_postfix_str(" ".join(headline), refresh=False)
        line = f"{self.describe_position()}  {format_metrics(values)}  {self.describe_timing()}"
        is_line_due = is_last or monotonic() - self.last_line_time > QUIET_SECONDS
        if self.verbose or (is_line_due and not is_interactive()):
            self.last_line_time = monotonic()
            log.info(line)
        else:
            log.info(line, extra=FILE_ONLY)

    def log_scores(self, scores: Scores, checkpoint: str | None = None) -> None:
        """Write each loader's scores to metrics.jsonl and the writers, and print them.

        `checkpoint` is given only for the final evaluation, and names the checkpoint that was scored.
        """
        for loader_name, metrics in scores.items():
            self.write_row(loader_name, metrics, checkpoint)
            log.info(f"{checkpoint or self.describe_position()}  {loader_name}: {format_metrics(metrics)}")

    def log_pictures(self, picture_folders: Mapping[str, PictureFolder]) -> None:
        """Log the texts that a visualizer made, and send its saved pictures to the writers that take them."""
        for split, saved_pictures in picture_folders.items():
            saved_pictures.log_texts()
            for file in saved_pictures.files:
                for writer in self.open_writers:
                    if hasattr(writer, "write_picture"):
                        writer.write_picture(split, self.progress.step, file)

    def write_row(self, split: str, values: Mapping[str, float], checkpoint: str | None = None) -> None:
        """Append a row for the current step to metrics.jsonl, and send its values to the writers."""
        if self.metrics_file is None:
            return
        row = {"step": self.progress.step, "epoch": self.progress.epoch, "split": split}
        if checkpoint:
            row["checkpoint"] = checkpoint
        unwritten_bytes = json.dumps(as_json(row | dict(values))).encode() + b"\n"
        while unwritten_bytes:  # An unbuffered write may take only a part.
            unwritten_bytes = unwritten_bytes[self.metrics_file.write(unwritten_bytes) :]
        for writer in self.open_writers:
            writer.write_scalars(f"{split}_{checkpoint}" if checkpoint else split, self.progress.step, values)

    def describe_position(self) -> str:
        """Return the run's step and epoch as text, such as `step 60/200  epoch 2`."""
        total = f"/{self.total_steps}" if self.total_steps else ""
        return f"step {self.progress.step}{total}  epoch {self.progress.epoch}"

    def describe_timing(self) -> str:
        """Return text with the speed since the last call, the wait for data, and the time that is left.

        Times stay out of metrics.jsonl, so that a repeated run writes an identical file.
        """
        has_later_steps = self.progress.step > self.first_step
        if has_later_steps and self.last_timing[0] < self.first_step:
            self.last_timing = self.timing_after_first_step
        last_step, seconds_before = self.last_timing
        self.last_timing = (self.progress.step, dict(self.timer.seconds))
        phase_seconds = {
            phase: seconds - seconds_before.get(phase, 0) for phase, seconds in self.timer.seconds.items()
        }
        steps = max(self.progress.step - last_step, 1)
        seconds = max(sum(phase_seconds.get(phase, 0) for phase in STEP_PHASES), 1e-9)
        data_fraction = phase_seconds.get("data", 0) / seconds
        text = f"{steps / seconds:.3g} steps/s  waiting for data {data_fraction:.0%}"
        if self.total_steps and has_later_steps:
            steps_left = self.total_steps - self.progress.step
            text += f"  {tqdm.format_interval(steps_left * seconds / steps)} left"
        if self.verbose:
            phases = [f"{phase} {1000 * total / steps:.2f}" for phase, total in phase_seconds.items()]
            text += f"  ms per step: {', '.join(phases)}"
        return text

    def close(self) -> None:
        self.bar.close()


class LogFile(logging.FileHandler):
    """The handler that writes output.log."""

    def filter(self, record: logging.LogRecord) -> bool:
        """Return False for a library's warning that a worker or an earlier start has written already."""
        if not getattr(record, "is_from_library", False):
            return True
        text = mask(record.getMessage())
        with suppress(OSError), Path(self.baseFilename).open(encoding="utf-8", errors="replace") as lines:
            return not any(text in line for line in lines)
        return True

    def format(self, record: logging.LogRecord) -> str:
        """Return the text of a message and its traceback, with any secrets masked."""
        return mask(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. A full disk is reported by the save that fails, and not at each message."""


@contextmanager
def logging_to(file: Path, earlier_messages: list[logging.LogRecord]) -> Iterator[None]:
    """Append the earlier messages to `file`, and then every message that labrig logs inside the block."""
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
    """Call `close`, and ignore any OSError.

    Closing flushes, and on a full disk that error would hide the one that ended the run.
    """
    with suppress(OSError):
        close()
