"""File locks that decide which process trains which trial of a search.

Each trial has a lock file in the search's folder, whose name is stored in the Optuna study. The process that
runs the trial holds the lock, so the trial becomes available as soon as that process dies. Only a machine
that has the search's folder, and therefore the trial's checkpoints, can take the trial over.
"""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from optuna.trial import TrialState

from concern.errors import InputError
from concern.files import display_path, make_folder
from experiment.run.lock import TAKEN, lock
from experiment.tuning.study import Study

LOCKS_FOLDER = "locks"


@dataclass
class TrialLock:
    """An exclusive lock on the trial with this number, which is held for as long as `file` is open."""

    number: int
    file: BinaryIO

    def release(self) -> None:
        """Free the trial for other processes, by closing its lock file."""
        self.file.close()


class TrialLocks:
    """The lock files of a search's trials, which keep two processes from training the same trial.

    Args:
        folder: The search's folder.
        has_all_runs: Whether every trial's run is in that folder. If the study is in a database, a run may be
            on another machine, and this machine must not resume that trial.
    """

    def __init__(self, study: Study, folder: Path, has_all_runs: bool) -> None:
        """Make the folder for the trials' lock files, inside the search's `folder`.

        `has_all_runs` is false if some trials may have run on other machines.
        """
        self.study = study
        self.has_all_runs = has_all_runs
        self.folder = make_folder(folder / LOCKS_FOLDER, "--save-root")

    def lock_next_trial(self, trial_count: int, excluded: Collection[int]) -> TrialLock | None:
        """Lock an interrupted trial, or else add and lock a new one. Return None if no trial is left.

        Only the first `trial_count` trials are considered, and none whose number is `excluded`.
        """
        trials = self.study.trials()
        for trial in trials[:trial_count]:
            if trial.state != TrialState.RUNNING or trial.number in excluded:
                continue
            if trial_lock := self.lock_interrupted_trial(trial.number, trial.user_attrs.get("lock")):
                return trial_lock
        return self.lock_new_trial(trial_count) if len(trials) < trial_count else None

    def lock_interrupted_trial(self, number: int, file_name: str | None) -> TrialLock | None:
        """Lock an unfinished trial to resume it. Return None if it is in use or belongs to another machine.

        `file_name` is the name of the trial's lock file, as stored in the study.
        """
        if not (file_name and file_name.isalnum()):  # Another program has added this trial to the study.
            return None
        if not self.has_all_runs and not (self.folder / file_name).exists():
            return None
        file = self.try_lock(file_name)
        if file is None:
            return None
        if self.study.trial(number).state != TrialState.RUNNING:  # The trial ended just now.
            file.close()
            return None
        return TrialLock(number, file)

    def lock_new_trial(self, trial_count: int) -> TrialLock | None:
        """Add a trial to the study and lock it. Return None if its number is `trial_count` or more.

        That happens if another machine added the last trial at the same time. The surplus trial stays in the
        study, and is trained only if the search is rerun with a larger --trials.
        """
        file_name = uuid.uuid4().hex
        file = self.try_lock(file_name)
        assert file
        self.study.add_trial(lock=file_name)
        newest_first = reversed(self.study.trials())
        number = next(trial.number for trial in newest_first if trial.user_attrs.get("lock") == file_name)
        if number >= trial_count:
            file.close()
            return None
        return TrialLock(number, file)

    def try_lock(self, file_name: str) -> BinaryIO | None:
        """Open and lock a file in the locks' folder, or return None if another process holds its lock."""
        file = (self.folder / file_name).open("ab")
        try:
            lock(file)
        except OSError as error:
            file.close()
            if error.errno in TAKEN:
                return None
            raise InputError(
                f"a search needs file locks, which {display_path(self.folder)} lacks; "
                "choose another --save-root"
            ) from None
        return file
