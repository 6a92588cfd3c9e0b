"""Which process trains which trial.

Each trial names a file in the search's folder, and its trainer holds that file's lock. So a trial is free
at the moment its process dies, and only to machines that have the folder with its checkpoints.
"""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from optuna.trial import TrialState

from concern.errors import InputError
from concern.files import make_folder, shown
from experiment.run.lock import TAKEN, lock
from experiment.tuning.study import Study

LOCKS = "locks"


@dataclass
class Claim:
    number: int
    file: BinaryIO

    def release(self) -> None:
        self.file.close()


class Claims:
    def __init__(self, study: Study, folder: Path, has_all_trials: bool) -> None:
        self.study, self.has_all_trials = study, has_all_trials
        self.folder = make_folder(folder / LOCKS, "--save-root")

    def take(self, count: int, but: Collection[int]) -> Claim | None:
        """One of the first `count` trials: an interrupted one, or else a new one."""
        trials = self.study.trials()
        for trial in trials[:count]:
            is_open = trial.state == TrialState.RUNNING and trial.number not in but
            if is_open and (claim := self.take_over(trial.number, trial.user_attrs.get("lock"))):
                return claim
        return self.add(count) if len(trials) < count else None

    def take_over(self, number: int, name: str | None) -> Claim | None:
        if not (name and name.isalnum()):  # another program has added it
            return None
        if not (self.has_all_trials or (self.folder / name).exists()) or not (file := self.locked(name)):
            return None
        if self.study.trial(number).state != TrialState.RUNNING:  # it ended just now
            file.close()
            return None
        return Claim(number, file)

    def add(self, count: int) -> Claim | None:
        name = uuid.uuid4().hex
        file = self.locked(name)
        assert file
        self.study.add(lock=name)
        number = next(
            one.number for one in reversed(self.study.trials()) if one.user_attrs.get("lock") == name
        )
        if number >= count:  # another machine was faster; this one waits for a larger --trials
            file.close()
            return None
        return Claim(number, file)

    def locked(self, name: str) -> BinaryIO | None:
        file = (self.folder / name).open("ab")
        try:
            lock(file)
        except OSError as error:
            file.close()
            if error.errno in TAKEN:
                return None
            raise InputError(
                f"a search needs file locks, which {shown(self.folder)} lacks; choose another --save-root"
            ) from None
        return file
