"""Keeping run.json and report.html up to date, so that even a killed run shows how far it got."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Any

from concern.errors import InputError, RunError
from concern.files import display_path
from concern.meters import PhaseTimer
from experiment.distributed.watchdog import Watchdog
from experiment.reporting.page import write_report
from experiment.run.console import FILE_ONLY
from experiment.run.folder import RunFolder
from experiment.run.metrics import as_json
from experiment.run.progress import Progress
from experiment.run.scores import BestScore, Scores

log = logging.getLogger("labrig")

MIN_SECONDS_BETWEEN_REPORTS = 30
MAX_REPORT_TIME_FRACTION = 0.002  # Writing reports may take at most this fraction of a run's time.


class RunStatus:
    """Records a run's progress and outcome in its run.json, and keeps its report.html up to date."""

    def __init__(self, run: RunFolder, timer: PhaseTimer) -> None:
        self.run = run
        self.timer = timer
        self.earlier_seconds = run.info.get("seconds", {})  # These are from before a resume.
        self.next_report = monotonic() + MIN_SECONDS_BETWEEN_REPORTS

    def record_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Record a saved checkpoint's step and scores in run.json, and rewrite report.html if that is due.

        Reports are spaced out so that writing them takes only a tiny fraction of the run's time.
        """
        best = BestScore(**checkpoint["components"]["ModelSaver"]["record"])
        self.run.update_info(**self.progress_info(checkpoint["progress"]["step"], checkpoint["scores"], best))
        if (started := monotonic()) > self.next_report:
            self.write_report()
            self.next_report = monotonic() + max(
                MIN_SECONDS_BETWEEN_REPORTS, (monotonic() - started) / MAX_REPORT_TIME_FRACTION
            )

    def record_end(self, progress: Progress, best: BestScore, **outcome: Any) -> None:
        """Record the last step and the scores in run.json when the run ends, and write the report.

        `outcome` has further entries for run.json, such as `status`.
        """
        self.run.update_info(
            **outcome, ended=utc_timestamp(), **self.progress_info(progress.step, progress.scores, best)
        )
        self.write_report()

    def record_failure(self, cause: str) -> None:
        """Mark the run as failed in run.json and in the report, if the folder can still be written."""
        with suppress(OSError):
            self.run.update_info(status="failed", error=cause, ended=utc_timestamp())
            self.write_report()

    @contextmanager
    def recording_failures(self, watchdog: Watchdog | None, after: Callable[[], None]) -> Iterator[None]:
        """Mark the run as failed, and then call `after`, if the block raises or another rank fails.

        In a distributed run, the `watchdog` detects the failure of another rank. An error in writing to the
        run folder is re-raised as a RunError, and any other error is re-raised unchanged.
        """

        def record_other_process_failure(cause: str) -> None:
            """Log and record another rank's failure, before the watchdog terminates this process."""
            self.record_failure(cause.partition("\n")[0])  # This comes first, since logging may be stuck.
            log.error(f"the run failed: {cause}", extra=FILE_ONLY)
            after()

        if watchdog:
            watchdog.before_exit = record_other_process_failure
        try:
            yield
        except BaseException as error:
            if watchdog:
                watchdog.exit_if_another_failed()
            is_self_explaining = isinstance(error, InputError | RunError | KeyboardInterrupt)
            log.error(f"the run failed: {error!r}", exc_info=not is_self_explaining, extra=FILE_ONLY)
            self.record_failure(f"{type(error).__name__}: {error}")
            after()
            if isinstance(error, OSError) and is_error_in_run_folder(self.run.path, error):
                reason = f"could not write in {display_path(self.run.path)}: {error.strerror}"
                raise RunError(f"{reason}. The earlier checkpoints are intact.") from None
            raise

    def progress_info(self, step: int, scores: Scores, best: BestScore) -> dict[str, Any]:
        """Return run.json's entries for the step, the scores, the best score and each phase's seconds."""
        seconds = dict(self.earlier_seconds)
        # The checkpoint-saving thread calls this while the loop keeps adding to the timer, so a copy is read.
        for phase, phase_seconds in self.timer.seconds.copy().items():
            seconds[phase] = round(seconds.get(phase, 0) + phase_seconds, 3)
        record = {"metric": best.metric, "mode": best.mode, "value": best.value, "step": best.step}
        return {
            "step": step,
            "scores": as_json(scores),
            "best": record if best.step else None,
            "seconds": seconds,
        }

    def write_report(self) -> None:
        """Write report.html, unless another run has taken over the folder. A failure gives only a warning."""
        if not self.run.is_held:
            return
        try:
            write_report(self.run.path)
        except OSError as error:
            log.warning(f"could not write the report: {error}")


def is_error_in_run_folder(run: Path, error: OSError) -> bool:
    """Return whether an OSError concerns the run folder `run`, as opposed to one of the user's own files.

    An error that names no file counts if it says that a disk is full or read-only.
    """
    if isinstance(error.filename, str | Path):
        return Path(error.filename).is_relative_to(run)
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def utc_timestamp() -> str:
    """Return the present time in UTC, as ISO 8601 text to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")
