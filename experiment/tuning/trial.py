"""A trial's side of a search: an ordinary run that reports its validations, and stops if it is poor."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from experiment.config import ExperimentConfig
from experiment.run.metrics import is_validation, read_rows
from experiment.run.scores import Scores, find_score
from experiment.training.loop import TrainingLoop
from experiment.training.metrics import Diverged
from experiment.training.stopping import PRUNED
from experiment.training.trainer import Trainer
from experiment.tuning.memory import is_out_of_memory
from experiment.workflows.result import Result
from experiment.workflows.train import train
from experiment.workflows.train_setup import Setup

if TYPE_CHECKING:
    from experiment.tuning.study import Study

TICKET_VARIABLE = "LABRIG_TRIAL"  # not a flag, since run.json keeps those and a URL may hold a password
GRACE = 0.1  # the part of a run in which it is not pruned


@dataclass
class Ticket:
    """Tells a run which trial it is."""

    folder: str
    url: str | None
    number: int
    may_prune: bool

    def environment(self) -> dict[str, str]:
        return {TICKET_VARIABLE: json.dumps(asdict(self))}


def take_ticket() -> Ticket | None:
    """Whatever the user's code starts must not inherit it."""
    text = os.environ.pop(TICKET_VARIABLE, None)
    return Ticket(**json.loads(text)) if text else None


class Reporter:
    """A hook. A verdict goes into the study before it is acted on, so a resume stops at the same place."""

    def __init__(self, study: "Study", ticket: Ticket, loop: TrainingLoop) -> None:
        self.study, self.ticket, self.loop = study, ticket, loop
        self.pruned_at = study.trial(ticket.number).user_attrs.get("pruned_at")
        self.validations = 0
        self.validated_step = -1  # of the last

    def before_train(self, trainer: Trainer) -> None:
        steps = {row["step"] for row in read_rows(trainer.folder) if is_validation(row)}
        self.validations, self.validated_step = len(steps), max(steps, default=-1)
        self.stop_if_pruned()

    def after_validation(self, trainer: Trainer, scores: Scores) -> None:
        self.validations += 1
        number, best = self.ticket.number, trainer.settings.model_saver.best
        loader, name = find_score(str(best.metric), scores)
        self.study.report(number, self.validations, signed(scores[loader][name], best.mode))
        grace = GRACE * (trainer.total_steps or 0)
        is_first_look, self.validated_step = self.validated_step < grace, trainer.step
        may_prune = self.ticket.may_prune and trainer.step >= grace and not self.is_over
        if may_prune and self.study.is_poor(number, self.validations, is_first_look):
            self.study.note(number, "pruned_at", self.validations)
            self.pruned_at = self.validations
        self.stop_if_pruned()

    @property
    def is_over(self) -> bool:
        return self.loop.length.is_over(self.loop.progress)

    def stop_if_pruned(self) -> None:
        if self.pruned_at and self.validations >= self.pruned_at and not self.is_over:
            self.loop.stopper.request = PRUNED


def signed(score: float, mode: str | None) -> float:
    return -score if mode == "min" else score


def train_trial(config: ExperimentConfig, started: float, ticket: Ticket) -> Result:
    from experiment.tuning.storage import explaining_storage_errors
    from experiment.tuning.study import Study

    def open_study() -> Study:
        return Study(Path(ticket.folder), ticket.url)

    def add_reporter(setup: Setup, loop: TrainingLoop) -> TrainingLoop:
        if setup.group.is_main:
            loop.hooks.add(Reporter(open_study(), ticket, loop))
        return loop

    with explaining_storage_errors():
        try:
            return train(config, started, add_reporter)
        except Exception as error:
            if isinstance(error, Diverged):
                open_study().note(ticket.number, "failure", "it diverged")
            elif is_out_of_memory(error):
                open_study().note(ticket.number, "failure", "it ran out of memory")
            raise
