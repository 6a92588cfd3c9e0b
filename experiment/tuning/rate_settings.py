"""Finding which setting determines the learning rate: the optimizer's `lr`, or a key of the schedule."""

from concern.config.plan import Call, Construction
from experiment.config import ExperimentConfig
from experiment.optim.own_rates import ignores_optimizer_rate, nested_schedules, own_rate_paths

OPTIMIZER_RATE_PATH = "train.scheduler.optimizer_args.lr"
SCHEDULE_PATH = "train.scheduler.learning_rate"


def schedule_calls(config: ExperimentConfig) -> dict[str, Call]:
    """Return the constructor calls of the main schedule and of those nested in it, by their dotted paths."""
    return nested_schedules(config.settings.train.scheduler.learning_rate, SCHEDULE_PATH)


def is_optimizer_rate_ignored(config: ExperimentConfig) -> bool:
    """Return whether the main schedule sets the rate without regard to the optimizer's `lr`."""
    call = config.settings.train.scheduler.learning_rate
    return call is not None and ignores_optimizer_rate(call, Construction(config.seed_for, config.flags))


def schedule_rate_paths(config: ExperimentConfig) -> list[str]:
    """Return the dotted paths of the `lr` or `max_lr` keys by which the main schedule sets its own rate."""
    return own_rate_paths(config.settings.train.scheduler.learning_rate, SCHEDULE_PATH)


def describe_ignored_rate(config: ExperimentConfig) -> str:
    """Return the start of an error message about a schedule that ignores the optimizer's rate."""
    path, call = list(schedule_calls(config).items())[-1]
    return f"{call.name}, at `{path}`, ignores the optimizer's rate and has no single `lr` or `max_lr`"
