"""Keeping run.json and report.html up to date, so that even a killed run says how far it came."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Any

from concern.errors import InputError, RunError
from concern.files import shown
from concern.meters import PhaseTimer
from experiment.distributed.watchdog import Watchdog
from experiment.reporting.page import write_report
from experiment.run.console import FILE_ONLY
from experiment.run.folder import RunFolder
from experiment.run.metrics import as_json
from experiment.run.progress import Progress
from experiment.run.scores import BestScore, Scores

log = logging.getLogger("labrig")

REPORT_SECONDS = 30  # the least time between two reports during a run
REPORT_SHARE = 0.002  # the largest part of the run's time that reports may take


class RunStatus:
    def __init__(self, run: RunFolder, timer: PhaseTimer) -> None:
        self.run = run
        self.timer = timer
        self.earlier_seconds = run.info.get("seconds", {})  # of the starts before this one
        self.next_report = monotonic() + REPORT_SECONDS

    def record_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        best = BestScore(**checkpoint["components"]["ModelSaver"]["record"])
        self.run.update_info(**self.summary(checkpoint["progress"]["step"], checkpoint["scores"], best))
        if (started := monotonic()) > self.next_report:
            self.write_report()
            self.next_report = monotonic() + max(REPORT_SECONDS, (monotonic() - started) / REPORT_SHARE)

    def record_end(self, progress: Progress, best: BestScore, **outcome: Any) -> None:
        self.run.update_info(**outcome, ended=now(), **self.summary(progress.step, progress.scores, best))
        self.write_report()

    def record_failure(self, cause: str) -> None:
        with suppress(OSError):
            self.run.update_info(status="failed", error=cause, ended=now())
            self.write_report()

    @contextmanager
    def recording_failures(self, watchdog: Watchdog | None, after: Callable[[], None]) -> Iterator[None]:
        """Record an error in this process, or one that the watchdog sees in another. Then call `after`."""

        def record_other_process(cause: str) -> None:
            log.error(f"the run failed: {cause}", extra=FILE_ONLY)
            self.record_failure(cause.partition("\n")[0])
            after()

        if watchdog:
            watchdog.before_exit = record_other_process
        try:
            yield
        except BaseException as error:
            if watchdog:
                watchdog.exit_if_another_failed()
            is_self_explaining = isinstance(error, InputError | RunError | KeyboardInterrupt)
            log.error(f"the run failed: {error!r}", exc_info=not is_self_explaining, extra=FILE_ONLY)
            self.record_failure(f"{type(error).__name__}: {error}")
            after()
            if isinstance(error, OSError) and is_about(self.run.path, error):
                reason = f"could not write in {shown(self.run.path)}: {error.strerror}"
                raise RunError(f"{reason}. The earlier checkpoints are intact.") from None
            raise

    def summary(self, step: int, scores: Scores, best: BestScore) -> dict[str, Any]:
        seconds = dict(self.earlier_seconds)
        for phase, spent in self.timer.seconds.copy().items():  # the loop may be adding to it meanwhile
            seconds[phase] = round(seconds.get(phase, 0) + spent, 3)
        record = {"metric": best.metric, "mode": best.mode, "value": best.value, "step": best.step}
        return {
            "step": step,
            "scores": as_json(scores),
            "best": record if best.step else None,
            "seconds": seconds,
        }

    def write_report(self) -> None:
        if not self.run.is_held:
            return
        try:
            write_report(self.run.path)
        except OSError as error:
            log.warning(f"could not write the report: {error}")


def is_about(run: Path, error: OSError) -> bool:
    """Whether the run folder cannot be written, as opposed to some file of the user's code."""
    if isinstance(error.filename, str | Path):
        return Path(error.filename).is_relative_to(run)
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
