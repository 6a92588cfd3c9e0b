"""Finding what monitors a run's validation scores: `best`, early stopping and plateau schedules."""

import logging

from experiment.optim.named_schedulers import PlateauScheduler
from experiment.run.scores import PlateauCounter
from experiment.training.hooks import Hooks
from experiment.training.monitors import BEST_KEY, Follower, Monitors, UnrankedError
from experiment.workflows.train_setup import Setup

log = logging.getLogger("labrig")

MONITORING_HOOK_CLASSES = (PlateauCounter, PlateauScheduler)  # These monitor a validation score.


def build_monitors(setup: Setup, hooks: Hooks) -> Monitors | None:
    """Return the Monitors, which resolve the scores that `best`, early stopping and schedules monitor.

    Any checkpoint must be restored already. Raise InputError if it is clear before training that nothing says
    whether a higher or a lower score is better, unless the run has no validations to choose between. Return
    None for such a run, and for a run without validation.
    """
    if not setup.validation:
        return None
    saver = setup.settings.model_saver
    best = Follower(
        key=BEST_KEY,
        monitor=saver.monitor,
        mode=saver.mode,
        stored_metric=saver.best.metric,
        stored_mode=saver.best.mode,
    )
    others = [as_follower(hook, setup) for hook in hooks.hooks if isinstance(hook, MONITORING_HOOK_CLASSES)]
    monitors = Monitors(setup.validation, best, others)
    try:
        monitors.check_before_training(setup.model)
    except UnrankedError as error:
        if others or saver.monitor or saver.best_only or not setup.timetable.validates_only_at_end():
            raise
        log.info(f"the run validates only at its end, and keeps no `best`, since {error}")
        return None
    return monitors


def as_follower(hook: PlateauCounter | PlateauScheduler, setup: Setup) -> Follower:
    """Describe the score that an early-stopping hook or a plateau schedule monitors, as a `Follower`.

    The result has the metric and mode that the experiment file sets, and those that the checkpoint stored.
    """
    key = "train.early_stopping" if hook is setup.settings.early_stopping else "learning_rate"
    if isinstance(hook, PlateauCounter):
        record = hook.best
        return Follower(
            key=key,
            monitor=hook.monitor,
            mode=hook.mode,
            stored_metric=record.metric,
            stored_mode=record.mode,
        )
    return Follower(
        key=key,
        monitor=hook.monitor,
        needs_mode=hook.lacks_mode,
        stored_metric=hook.record["metric"],
        stored_mode=hook.record["mode"],
    )
