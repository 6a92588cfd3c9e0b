"""What a run writes about its state as it goes: checkpoints, run.json and the report."""

import logging
from time import monotonic
from typing import Any

from concern.errors import InputError
from experiment.background import Background
from experiment.journal import Journal, as_json
from experiment.reporting.page import write_report
from experiment.run_folder import RunFolder
from experiment.state import RunState

log = logging.getLogger("labrig")

REPORT_SECONDS = 30  # at least, between two reports during a run
REPORT_SHARE = 0.002  # of its time, at most


class Accounts:
    """Saves checkpoints, and with each brings run.json and the report up to date for a run that is killed."""

    def __init__(self, run: RunFolder, state: RunState, journal: Journal) -> None:
        self.run, self.state, self.journal = run, state, journal
        self.background = Background()
        self.earlier_seconds = run.facts.get("seconds", {})
        self.next_report = monotonic() + REPORT_SECONDS

    def standing(self) -> dict[str, Any]:
        state, before = self.state, self.earlier_seconds
        seconds = {phase: round(before.get(phase, 0) + one, 3) for phase, one in state.watch.seconds.items()}
        record = state.settings.model_saver.record
        best = {key: getattr(record, key) for key in ("metric", "mode", "value", "step")}
        return {
            "step": state.progress.step,
            "scores": as_json(state.scores),
            "best": best if record.step else None,
            "seconds": before | seconds,
        }

    def save(self, names: list[str]) -> None:
        """Take a checkpoint now, and write it while training goes on."""
        checkpoint, standing = self.state.capture(self.journal.length()), self.standing()

        def write(snapshot: dict[str, Any]) -> None:
            self.journal.sync()  # the rows that it counts must not be lost before it is
            self.state.settings.model_saver.save(snapshot, self.run.path, names)
            self.run.note(**standing)
            self.refresh_report()

        if self.run.is_held:
            self.background.save(checkpoint, write)

    def refresh_report(self) -> None:
        if (started := monotonic()) > self.next_report:
            report(self.run)
            self.next_report = monotonic() + max(REPORT_SECONDS, (monotonic() - started) / REPORT_SHARE)


def report(run: RunFolder) -> None:
    try:
        if run.is_held:
            write_report(run.path)
    except (OSError, InputError) as error:
        log.warning(f"could not write the report: {error}")
