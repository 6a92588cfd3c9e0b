"""A search's Optuna study, and the choice of each trial's values.

Optuna's own loop keeps the sampler's random state in memory, and abandons a trial that was killed. Here a
trial's values depend only on the stored study, the seed and the trial's number, so a search that is killed
and resumed chooses the same values.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import PercentilePruner
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from concern.seeding import derive_seed
from experiment.tuning.space import Dimension
from experiment.tuning.storage import open_storage

RANDOM_TRIAL_COUNT = 10  # This many trials are random, before the sampler learns from the scores.
MIN_TRIALS_BEFORE_PRUNING = 5  # A trial is pruned only by comparison with at least this many others.
MAX_DUPLICATE_DRAWS = 4  # After this many draws of already tried values, a random sampler takes over.


class Study:
    """The Optuna study of one search, whose trials are addressed by their numbers.

    The study always maximises, so a score is negated if lower is better. The reason is that Optuna needs the
    direction when the study is created, while a score's direction is known only at the first validation.
    """

    def __init__(self, search_folder: Path, storage_url: str | None) -> None:
        """Open or create a search's Optuna study, in the database `storage_url` or else in its folder."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.storage = open_storage(search_folder, storage_url)
        self.study = optuna.create_study(
            storage=self.storage, study_name=search_folder.name, direction="maximize", load_if_exists=True
        )
        self.study_id = self.storage.get_study_id_from_name(search_folder.name)

    def trials(self) -> list[FrozenTrial]:
        """Return all trials as they are stored now, in the order of their numbers."""
        return self.study.get_trials(deepcopy=False)

    def trial(self, number: int) -> FrozenTrial:
        """Return the trial with this number, as it is stored now."""
        return self.storage.get_trial(self.trial_id(number))

    def trial_id(self, number: int) -> int:
        """Return the id under which Optuna's storage keeps the trial with this number."""
        return self.storage.get_trial_id_from_study_id_trial_number(self.study_id, number)

    def add_trial(self, **attributes: Any) -> None:
        """Add a running trial with these user attributes. Its values are chosen later, by `values_for`."""
        self.study.add_trial(create_trial(state=TrialState.RUNNING, user_attrs=attributes))

    def set_attribute(self, number: int, key: str, value: Any) -> None:
        """Store a value in a running trial's `user_attrs`."""
        self.storage.set_trial_user_attr(self.trial_id(number), key, value)

    def values_for(self, number: int, dimensions: Sequence[Dimension], seed: int) -> dict[str, Any]:
        """Return the value of each searched setting in trial `number`, by dotted path.

        Values that the study has not stored yet are sampled and stored, so a resumed trial keeps its values.
        """
        stored_values = self.trial(number).params
        if len(stored_values) < len(dimensions):
            earlier_trials = [trial for trial in self.trials() if len(trial.params) == len(dimensions)]
            values = choose_values(dimensions, earlier_trials, derive_seed("search", seed, number) % 2**32)
            for dimension in dimensions:
                if dimension.path not in stored_values:
                    distribution = distribution_of(dimension)
                    value = distribution.to_internal_repr(values[dimension.path])
                    self.storage.set_trial_param(self.trial_id(number), dimension.path, value, distribution)
        return self.trial(number).params

    def report_validation(self, number: int, validation_number: int, value: float) -> None:
        """Store the score of trial `number` at its nth validation, unless it was stored before a resume.

        Scores are keyed by the count of validations instead of by step, since a step may cover different
        amounts of data in different trials.
        """
        if validation_number not in self.trial(number).intermediate_values:
            self.storage.set_trial_intermediate_value(self.trial_id(number), validation_number, value)

    def should_prune(self, number: int, validation_number: int, is_first_check: bool) -> bool:
        """Return whether trial `number` should be stopped early, because its best score so far is poor.

        That score is compared with the scores that the finished trials had at the same validation. The first
        time that a trial is checked for pruning (`is_first_check`), it must reach their median. After that it
        need only reach their worst score. Scores are noisy, so even a good trial would sooner or later be
        pruned if it had to reach the median at every validation.

        Trials may differ in length, so only those count that have a score at this validation.
        """
        trial = self.trial(number)
        if trial.last_step != validation_number:  # A resumed trial is repeating an earlier validation.
            return False
        finished_trials = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        scores = [rival.intermediate_values.get(validation_number, math.nan) for rival in finished_trials]
        if sum(map(math.isfinite, scores)) < MIN_TRIALS_BEFORE_PRUNING:
            return False
        return bool(PercentilePruner(50 if is_first_check else 100).prune(self.study, trial))

    def end_trial(self, number: int, state: TrialState, value: float | None = None) -> None:
        """Mark a trial as complete with its score, or as pruned or failed."""
        self.study.tell(number, value, state)


def distribution_of(dimension: Dimension) -> BaseDistribution:
    """Return the Optuna distribution for a searched setting's range or choices."""
    if dimension.kind == "choice":
        return CategoricalDistribution(dimension.values)
    low, high = dimension.values
    if dimension.is_integer:
        return IntDistribution(low, high, log=dimension.kind == "logint")
    return FloatDistribution(low, high, log=dimension.kind == "log")


def choose_values(
    dimensions: Sequence[Dimension], earlier_trials: list[FrozenTrial], seed: int
) -> dict[str, Any]:
    """Sample a new trial's value for each searched setting, by dotted key, with Optuna's TPE sampler.

    The sampler learns from `earlier_trials`. If it draws the same values as an earlier trial, it draws again,
    since training is deterministic and a repeat would give an identical result. The number of draws is
    limited, so a repeat is still possible.
    """
    scratch_study = optuna.create_study(
        direction="maximize", sampler=TPESampler(seed=seed, n_startup_trials=RANDOM_TRIAL_COUNT)
    )
    scratch_study.add_trials([with_failure_as_pruned(trial) for trial in earlier_trials])
    sorted_dimensions = sorted(dimensions, key=lambda dimension: dimension.path)
    distributions = {dimension.path: distribution_of(dimension) for dimension in sorted_dimensions}
    earlier_values = [trial.params for trial in earlier_trials]
    for attempt in range(MAX_DUPLICATE_DRAWS + 20 * len(earlier_values) + 1):
        if attempt == MAX_DUPLICATE_DRAWS:
            scratch_study = optuna.create_study(sampler=RandomSampler(seed))
        draw = scratch_study.ask(distributions).params
        values = {dimension.path: dimension.round_value(draw[dimension.path]) for dimension in dimensions}
        if values not in earlier_values:
            break
    return values


def with_failure_as_pruned(trial: FrozenTrial) -> FrozenTrial:
    """Return a failed trial converted to a pruned trial with no scores, and any other trial unchanged.

    Optuna's sampler ignores failed trials, so it would keep trying their values. It does learn to avoid the
    values of pruned trials.
    """
    if trial.state != TrialState.FAIL:
        return trial
    return create_trial(state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions)
