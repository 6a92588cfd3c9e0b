"""Settling which scores `best`, early stopping and plateau schedules follow, and which way is better."""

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


@dataclass(frozen=True, kw_only=True)
class Follower:
    """Something that follows a validation score, with what the file and a resumed checkpoint say of that.

    Args:
        key: The follower's section in the file, for messages.
        monitor: The score that the file names, or None for the default.
        mode: The direction that the file gives.
        needs_mode: False for a scheduler that has its direction among its own arguments, or takes none.
        stored_metric: The `loader/metric` that it followed before the run was resumed.
        stored_mode: The direction in which it did so.
    """

    key: str
    monitor: str | None
    mode: Mode | None = None
    needs_mode: bool = True
    stored_metric: str | None = None
    stored_mode: Mode | None = None


class Monitors:
    """The scores that a run follows. Each must have a direction, or the run stops.

    A direction comes from the first of these that gives one: the follower's `mode`, the measurer, labrig's
    list of known metrics, the checkpoint that the run resumed from, and `best` if it follows the same metric.

    Attributes:
        modes: The direction of each followed score by name, for followers without a `mode`.
        known_by_name: The followers whose direction is labrig's default for a name, each with that name.
    """

    def __init__(self, validation: Evaluator, best: Follower, others: list[Follower]) -> None:
        self.validation = validation
        self.measurer = validation.structure.measurer
        self.best = best
        self.followers = [best, *others]
        self.modes: dict[str, Mode] = {}
        self.known_by_name: list[tuple[Follower, str]] = []
        self.has_printed_defaults = False

    def check_before_training(self, model: nn.Module) -> None:
        """Raise UndeclaredError if it is already clear that a followed score will have no direction.

        If the file and the measurer do not say enough, the first validation batch is scored in a dry run.
        What that cannot tell is left to `settle`. Every process must call this.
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
        """Return whether each follower's direction is certain without running the measurer."""
        main_name = main_score(self.measurer, None)
        is_best_named = self.best_monitor(main_name) is not None
        if is_metric(self.measurer):
            metrics = members_of(self.measurer).values()
            if all(getattr(metric, "higher_is_better", None) is not None for metric in metrics):
                return True
        if not (is_best_named or self.best.mode or declares_main_mode(self.measurer)):
            return False
        return not self.find_directions(main_name, self.split_monitor)

    def settle(self, scores: Scores) -> str:
        """Return the score that `best` follows in this validation, and bring `modes` up to date.

        Raise an InputError if a followed score is missing or has no direction. That must happen here, before
        the scores reach any follower, so that the run can still be saved.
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
        """Fill `modes` and `known_by_name`, and return each follower that lacks a direction, with its score.

        Args:
            main_name: The measurer's main score, or None if that is not known yet.
            locate: Returns the loader and the metric that a `monitor` names.
        """
        best_monitor = self.best_monitor(main_name)
        best_score = locate(best_monitor) if best_monitor else None
        self.modes, self.known_by_name = {}, []
        undirected = []
        for follower in self.followers:
            score = locate(follower.monitor) if follower.monitor else best_score
            if score is None or follower.mode or (follower is not self.best and score == best_score):
                continue
            name = score[1]
            mode = self.measurers_mode(name, main_name)
            if mode is None and (mode := known_mode(name)) and follower.needs_mode:
                self.known_by_name.append((follower, name))
            # A resumed scheduler may have stored no direction, and then goes on with its own default.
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
        """Return the score that `best` follows, given the measurer's main one, or None if it is not known.

        Raise UndeclaredError for a torchmetrics collection without a `monitor`, since the order of its scores
        is that of the alphabet. A resumed run goes on with the score that it followed.
        """
        if self.best.monitor:
            return self.best.monitor
        names = list(members_of(self.measurer)) if is_metric(self.measurer) else []
        if len(names) < 2 or main_score(self.measurer, None):
            return main_name or self.best.stored_metric
        if self.best.stored_metric:
            return self.best.stored_metric
        raise UndeclaredError(
            f"the measurer is a collection of {', '.join(names)}, so labrig cannot tell which score `best` "
            f"should follow; name one with `{BEST_KEY}.monitor`"
        )

    def split_monitor(self, monitor: str) -> LoaderAndName:
        """Return the loader and the metric that a `monitor` names, without looking at any scores."""
        for loader in self.validation.feeds:
            if monitor.startswith(f"{loader}/"):
                return loader, monitor.removeprefix(f"{loader}/")
        return next(iter(self.validation.feeds)), monitor

    def measurers_mode(self, name: str, main_name: str | None) -> Mode | None:
        """Return the direction that the measurer declares for a score, or None if it declares none."""
        if self.measurer is None and name == "loss":
            return "min"
        return self.validation.metric_modes.get(name) or declared_mode(self.measurer, name, main_name)


def missing_mode(follower: Follower, name: str) -> UndeclaredError:
    """Return the error for a followed score whose direction nothing gives."""
    advice = f"set `{follower.key}.mode` to `max` or `min`"
    if not follower.monitor:
        advice += f", name another score with `{follower.key}.monitor`"
    return UndeclaredError(
        f"labrig does not know whether a higher or a lower `{name}` is better; {advice}, or give the "
        "measurer the attribute `higher_is_better`"
    )
