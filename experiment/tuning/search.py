"""A search's work: the next trial to train, and what each one's end means."""

import signal
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from concern.config.mistakes import ConfigError
from concern.errors import InputError
from concern.files import shown
from concern.streams import tell
from concern.tables import figure
from experiment.config import ExperimentConfig
from experiment.reporting.comparison import printable, short_names
from experiment.run.folder import newest_version, saved_config
from experiment.run.info import read_info
from experiment.run.moving import has_settings_of
from experiment.training.stopping import TIME_LIMIT
from experiment.tuning.claims import LOCKS, Claim, Claims
from experiment.tuning.jobs import Job, is_stop
from experiment.tuning.plan import Plan
from experiment.tuning.storage import JOURNAL
from experiment.tuning.study import Study
from experiment.tuning.trial import Ticket, signed

# The system kills a process that takes too much memory, but so may a person. So a trial gets further tries.
MOST_DEATHS = 3  # with no checkpoint between them


class Search:
    def __init__(self, plan: Plan, count: int, url: str | None, may_prune: bool) -> None:
        self.plan, self.url, self.may_prune = plan, url, may_prune
        self.count = int(min(count, plan.space.size))
        refuse_other_storage(plan.folder, url)
        self.study = Study(plan.folder, url)
        self.claims = Claims(self.study, plan.folder, has_all_trials=url is None)
        self.errors: list[int] = []  # trials that an error left open, which is no verdict on their settings
        self.stopped: list[int] = []
        self.deaths: Counter[tuple[int, int]] = Counter()  # by trial and saved step

    def next_job(self) -> Job | None:
        while claim := self.claims.take(self.count, but=self.errors + self.stopped):
            number = claim.number
            chosen = self.study.settings(number, self.plan.space.dimensions, self.plan.first.seed)
            if not self.needs_training(number, chosen):
                claim.release()
                continue
            tell(f"\ntrial {number}: {self.label(chosen)}")
            words = self.plan.space.overrides(chosen)
            words += [f"--save-root={self.plan.folder}", f"--tag={self.plan.tag(number)}"]
            ticket = Ticket(str(self.plan.folder), self.url, number, self.may_prune)
            resumes = self.run_of(number) is not None
            return Job(f"trial {number}", words, partial(self.after, claim), resumes, ticket.environment())
        return None

    def after(self, claim: Claim, status: int) -> bool:
        if not self.record_if_ended(claim.number):
            self.note_interruption(claim.number, status)
        claim.release()
        return claim.number in self.errors

    def note_interruption(self, number: int, status: int) -> None:
        if is_stop(status):
            self.stopped.append(number)
        elif status < 0:
            self.count_death(number, signal.Signals(-status))
        else:
            self.errors.append(number)

    def count_death(self, number: int, cause: signal.Signals) -> None:
        place = number, self.info(number).get("step", 0)
        self.deaths[place] += 1
        if self.deaths[place] < MOST_DEATHS:
            tell(f"trial {number} was killed by {cause.name}, and is resumed")
        elif cause.name == "SIGKILL":
            self.record_failure(number, f"it was killed {MOST_DEATHS} times, as for lack of memory")
        else:
            tell(f"trial {number} was killed by {cause.name}")
            self.errors.append(number)

    def record_if_ended(self, number: int) -> bool:
        info = self.info(number)
        status, best = info.get("status"), info.get("best")
        is_out_of_time = status == "stopped" and info.get("stopped_by") == TIME_LIMIT
        if failure := self.study.trial(number).user_attrs.get("failure"):
            self.record_failure(number, failure)
        elif status == "pruned":
            self.study.end(number, TrialState.PRUNED)
            tell(f"trial {number} was pruned at step {info['step']}")
        elif status != "finished" and not is_out_of_time:
            return False
        elif best:
            self.study.note(number, "score", [best["metric"], best["value"]])
            self.study.end(number, TrialState.COMPLETE, signed(best["value"], best["mode"]))
            leader = self.best()
            assert leader
            standing = "the best so far" if leader.number == number else f"trial {leader.number} is the best"
            tell(f"trial {number} has {score_of(self.study.trial(number))}; {standing}")
        elif is_out_of_time:
            self.record_failure(number, "it had no score within `train.time_limit`")
        else:
            self.record_failure(number, "it had no finite score")
        return True

    def needs_training(self, number: int, chosen: dict[str, Any]) -> bool:
        """If not, the trial's end is recorded."""
        try:
            config = self.plan.config(chosen)
        except ConfigError as error:  # each value has passed the check, but not with all the others
            self.record_failure(number, f"{self.label(chosen)} fails the check: {error.mistakes[0].problem}")
            return False
        self.refuse_other_run(number, config)
        # A kill may have come between the end of the run and the study's record of it.
        return not self.record_if_ended(number)

    def refuse_other_run(self, number: int, config: ExperimentConfig) -> None:
        """Its score would be taken for that of this trial's settings."""
        run = self.run_of(number)
        if run and saved_config(run) and not has_settings_of(run, config.yaml(), but="tag"):
            raise InputError(
                f"{shown(run)} has other settings than trial {number}, as when the study was deleted or "
                "--storage has changed. Remove that run, or give a --tag to start another search"
            )

    def record_failure(self, number: int, reason: str) -> None:
        self.study.note(number, "failure", reason)
        self.study.end(number, TrialState.FAIL)
        tell(f"trial {number} failed: {reason}")

    def label(self, chosen: dict[str, Any]) -> str:
        names = short_names([dimension.path for dimension in self.plan.space.dimensions])
        return printable(" ".join(f"{name}={chosen[path]}" for path, name in names.items()))

    def trials(self) -> list[FrozenTrial]:
        """With those of an earlier, larger --trials, but not one that was added and never begun."""
        return [trial for trial in self.study.trials() if trial.number < self.count or trial.params]

    def run_of(self, number: int) -> Path | None:
        return newest_version(self.plan.home(number))

    def info(self, number: int) -> dict[str, Any]:
        return read_info(run) if (run := self.run_of(number)) else {}

    def best(self) -> FrozenTrial | None:
        """The earliest of equals."""
        scored = [trial for trial in self.study.trials() if trial.state == TrialState.COMPLETE]
        return max(scored, key=lambda trial: trial.values[0], default=None)


def refuse_other_storage(folder: Path, url: str | None) -> None:
    """A second study in the folder would mix its trials with the first's."""
    has_begun, has_journal = (folder / LOCKS).exists(), (folder / JOURNAL).exists()
    if url and has_journal:
        problem = f"keeps its study in {JOURNAL}; leave out --storage"
    elif not url and has_begun and not has_journal:
        problem = f"has no {JOURNAL}; give the --storage that it was started with"
    else:
        return
    raise InputError(f"the search in {shown(folder)} {problem}, or give a --tag to start another")


def score_of(trial: FrozenTrial) -> str:
    metric, value = trial.user_attrs["score"]
    return f"{metric} {figure(value)}"
