"""Choosing the validation scores that the `best` checkpoint, early stopping and plateau schedules monitor.

Each monitored score needs a direction (`mode`): "max" if higher is better, and "min" if lower is.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from concern.errors import UndeclaredError
from experiment.evaluation.dry_run import score_first_batch
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.measurers import (
    declared_mode,
    declares_main_mode,
    is_metric,
    main_score,
    members_of,
)
from experiment.run.directions import Mode, known_mode
from experiment.run.scores import Scores, find_score

log = logging.getLogger("labrig")

BEST_KEY = "train.model_saver"

LoaderAndName = tuple[str, str]


class UnrankedError(UndeclaredError):
    """Nothing says which score to monitor, or whether higher or lower is better."""


@dataclass(frozen=True, kw_only=True)
class Follower:
    """Something that monitors a validation score: the `best` checkpoint, early stopping or a scheduler.

    Args:
        key: The follower's section in the experiment file, for messages.
        monitor: The score that the file names, or None for the default.
        mode: The direction that the file gives: "max" if higher is better, or "min".
        needs_mode: False for a scheduler that has a `mode` among its own arguments, or that takes none.
        stored_metric: The `loader/metric` that it monitored before the run was resumed.
        stored_mode: The direction that it used before the run was resumed.
    """

    key: str
    monitor: str | None
    mode: Mode | None = None
    needs_mode: bool = True
    stored_metric: str | None = None
    stored_mode: Mode | None = None


class Monitors:
    """Works out which validation scores a run monitors, and whether higher or lower is better for each.

    A "follower" is anything that monitors a score: the `best` checkpoint, early stopping or a scheduler. Its
    score's direction ("max" or "min") comes from the first of these that gives one: the follower's `mode`,
    the measurer, labrig's list of known metrics, the checkpoint that the run resumed from, and `best` if that
    monitors the same metric. If none does, the run stops with an error.

    Attributes:
        modes: The direction of each monitored score by name, for followers without a `mode`.
        known_by_name: The followers whose direction comes from the list of known metrics, each with the
            metric's name.
    """

    def __init__(self, validation: Evaluator, best: Follower, others: list[Follower]) -> None:
        """Store what monitors validation scores: the `best` checkpoint, and `others` such as schedulers."""
        self.validation = validation
        self.measurer = validation.structure.measurer
        self.best = best
        self.followers = [best, *others]
        self.modes: dict[str, Mode] = {}
        self.known_by_name: list[tuple[Follower, str]] = []
        self.has_printed_defaults = False

    def check_before_training(self, model: nn.Module) -> None:
        """Fail early, with UnrankedError, if nothing says whether a monitored score should be high or low.

        If the experiment file and the measurer do not say enough, the first validation batch is scored in a
        dry run. Cases that remain open are checked by `resolve` at the first validation. Every process must
        call this.
        """
        needs_scores = not self.has_all_directions()
        first_scores = score_first_batch(self.validation, model, needs_scores)
        if not needs_scores:
            return
        first_loader = next(iter(self.validation.feeds))
        main_name = main_score(self.measurer, first_scores)
        for follower, (loader, name) in self.find_directions(main_name, self.split_monitor):
            if first_scores and loader == first_loader:
                find_score(name, {loader: first_scores})  # This reports a name that is merely misspelt.
            elif is_metric(self.measurer) or (main_name is None and declares_main_mode(self.measurer)):
                continue  # The measurer may give the direction together with the score.
            raise missing_mode(follower, name)

    def has_all_directions(self) -> bool:
        """Return whether "max" or "min" is known for every monitored score, without running the measurer."""
        main_name = main_score(self.measurer, None)
        is_best_named = self.best_monitor(main_name) is not None
        if is_metric(self.measurer):
            metrics = members_of(self.measurer).values()
            if all(getattr(metric, "higher_is_better", None) is not None for metric in metrics):
                return True
        if not (is_best_named or self.best.mode or declares_main_mode(self.measurer)):
            return False
        return not self.find_directions(main_name, self.split_monitor)

    def resolve(self, scores: Scores) -> str:
        """Return the name of the score that selects the `best` checkpoint, and update `modes`.

        This is called with the scores of each validation. Raise an InputError if a monitored score is
        missing, or if it is not known whether higher or lower is better. The error must come here, before
        early stopping or a scheduler sees the scores, so that a checkpoint can still be saved.
        """
        first_scores = next(iter(scores.values()))
        main_name = main_score(self.measurer, first_scores)
        for follower, (_, name) in self.find_directions(main_name, partial(find_score, scores=scores)):
            raise missing_mode(follower, name)
        monitor = self.best_monitor(main_name)
        assert monitor
        if not self.has_printed_defaults:
            self.has_printed_defaults = True
            is_named = self.best.monitor or main_score(self.measurer, None)
            if monitor == main_name and len(first_scores) > 1 and not is_named:
                log.info(f"`{monitor}` is the measurer's first score; `{BEST_KEY}.monitor` can name another")
            for follower, name in self.known_by_name:
                better = "higher" if self.modes[name] == "max" else "lower"
                log.info(f"by default a {better} `{name}` is better; `{follower.key}.mode` overrides that")
        return monitor

    def find_directions(
        self, main_name: str | None, locate: Callable[[str], LoaderAndName]
    ) -> list[tuple[Follower, LoaderAndName]]:
        """Work out whether higher or lower is better for each monitored score, and store that in `modes`.

        `known_by_name` is refilled too. Return the followers (the `best` checkpoint, early stopping,
        schedulers) whose direction is still unknown, each with the `(loader, metric)` that it monitors.

        Args:
            main_name: The name of the measurer's main score, or None if that is not known yet.
            locate: A function that splits a `monitor` setting into `(loader, metric)`.
        """
        best_monitor = self.best_monitor(main_name)
        best_score = locate(best_monitor) if best_monitor else None
        self.modes, self.known_by_name = {}, []
        undirected = []
        for follower in self.followers:
            score = locate(follower.monitor) if follower.monitor else best_score
            if score is None or follower.mode or (follower is not self.best and score == best_score):
                continue
            _, name = score
            mode = self.measurers_mode(name, main_name)
            if mode is None and (mode := known_mode(name)) and follower.needs_mode:
                self.known_by_name.append((follower, name))
            # A resumed scheduler may have stored no direction, and then keeps its own default.
            is_resumed = follower.stored_metric == "/".join(score)
            if mode is None and is_resumed:
                mode = follower.stored_mode
            elif mode is None and best_score and best_score[1] == name:
                mode = self.best.mode or self.modes.get(name)
            if mode:
                self.modes.setdefault(name, mode)
            elif follower.needs_mode and not is_resumed:
                undirected.append((follower, score))
        return undirected

    def best_monitor(self, main_name: str | None) -> str | None:
        """Return the name of the score that selects the `best` checkpoint, or None if it is not known yet.

        That is the file's `monitor`, or else `main_name` (the measurer's main score), or else the score that
        a resumed run has monitored so far. A torchmetrics collection sorts its scores alphabetically, so its
        first score is not used as a default. Raise UnrankedError if nothing else names one of its scores.
        """
        if self.best.monitor:
            return self.best.monitor
        names = list(members_of(self.measurer)) if is_metric(self.measurer) else []
        if len(names) < 2 or main_score(self.measurer, None):
            return main_name or self.best.stored_metric
        if self.best.stored_metric:
            return self.best.stored_metric
        raise UnrankedError(
            f"the measurer is a collection of {', '.join(names)}, so labrig cannot tell which score `best` "
            f"should follow; name one with `{BEST_KEY}.monitor`"
        )

    def split_monitor(self, monitor: str) -> LoaderAndName:
        """Split a `monitor` setting such as "val/accuracy" into `(loader, metric)`, without using any scores.

        If the setting does not start with a loader's name, it refers to the first validation loader.
        """
        for loader in self.validation.feeds:
            if monitor.startswith(f"{loader}/"):
                return loader, monitor.removeprefix(f"{loader}/")
        return next(iter(self.validation.feeds)), monitor

    def measurers_mode(self, name: str, main_name: str | None) -> Mode | None:
        """Return "max" or "min" as the measurer declares it for the score `name`, or None if it does not.

        `main_name` is the measurer's main score. Without a measurer, the score is the loss, which is
        minimized.
        """
        if self.measurer is None and name == "loss":
            return "min"
        return self.validation.metric_modes.get(name) or declared_mode(self.measurer, name, main_name)


def missing_mode(follower: Follower, name: str) -> UnrankedError:
    """Return the error to raise when it is unknown whether a higher or a lower score `name` is better."""
    advice = f"set `{follower.key}.mode` to `max` or `min`"
    if not follower.monitor:
        advice += f", name another score with `{follower.key}.monitor`"
    return UnrankedError(
        f"labrig does not know whether a higher or a lower `{name}` is better; {advice}, or give the "
        "measurer the attribute `higher_is_better`"
    )
