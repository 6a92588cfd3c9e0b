"""A search's Optuna study, and the choice of each trial's values.

Optuna's own loop keeps a sampler's generator in memory, and gives up a trial that was killed. Here each
choice is a function of what is stored and of the trial's number, so it comes out the same after any kill.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import MedianPruner, PercentilePruner
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from concern.seeding import derive_seed
from experiment.tuning.space import Dimension
from experiment.tuning.storage import open_storage

RANDOM_TRIALS = 10  # This many trials are random, before the sampler learns from the scores.
UNPRUNED_TRIALS = 5  # This many trials must have finished before any is pruned.
MOST_REPEATS = 4  # After this many draws of values that were tried already, a random sampler takes over.


class Study:
    """The Optuna study of one search, whose trials are addressed by their numbers.

    The study always maximises, and a score is stored with its sign changed if lower is better. A study needs
    its direction when it is made, but a score's direction is known only at the first validation.
    """

    def __init__(self, search_folder: Path, storage_url: str | None) -> None:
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
        """Return the id by which the storage knows the trial with this number."""
        return self.storage.get_trial_id_from_study_id_trial_number(self.study_id, number)

    def add_trial(self, **attributes: Any) -> None:
        """Add a running trial with these user attributes. Its values are chosen later, by `values_for`."""
        self.study.add_trial(create_trial(state=TrialState.RUNNING, user_attrs=attributes))

    def set_attribute(self, number: int, key: str, value: Any) -> None:
        """Store a value in a running trial's `user_attrs`."""
        self.storage.set_trial_user_attr(self.trial_id(number), key, value)

    def values_for(self, number: int, dimensions: Sequence[Dimension], seed: int) -> dict[str, Any]:
        """Return a trial's value for each searched setting, by path.

        Values that the study does not hold yet are chosen and stored.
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
        """Store a trial's score at its nth validation, unless it was stored before a resume.

        Trials are compared by validation and not by step, since their steps may differ in size.
        """
        if validation_number not in self.trial(number).intermediate_values:
            self.storage.set_trial_intermediate_value(self.trial_id(number), validation_number, value)

    def should_prune(self, number: int, validation_number: int, is_first_judgement: bool) -> bool:
        """Return whether a trial's best score so far is poor beside the finished trials' at this validation.

        At its first judgement a trial must reach their median, and later only their worst. Scores are noisy,
        so a good trial that had to reach the median at every validation would miss it at some.
        """
        trial = self.trial(number)
        if trial.last_step != validation_number:  # A resumed trial repeats validations that it has passed.
            return False
        if is_first_judgement:
            return bool(MedianPruner(UNPRUNED_TRIALS).prune(self.study, trial))
        return bool(PercentilePruner(100, UNPRUNED_TRIALS).prune(self.study, trial))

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
    """Return a value for each searched setting, by path, drawn by a sampler that knows the earlier trials.

    A combination that an earlier trial had is drawn again, since a repeat would only give the same bits.
    """
    scratch_study = optuna.create_study(
        direction="maximize", sampler=TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    )
    scratch_study.add_trials([with_failure_as_pruned(trial) for trial in earlier_trials])
    sorted_dimensions = sorted(dimensions, key=lambda dimension: dimension.path)
    distributions = {dimension.path: distribution_of(dimension) for dimension in sorted_dimensions}
    earlier_values = [trial.params for trial in earlier_trials]
    for attempt in range(MOST_REPEATS + 20 * len(earlier_values) + 1):
        if attempt == MOST_REPEATS:
            scratch_study = optuna.create_study(sampler=RandomSampler(seed))
        draw = scratch_study.ask(distributions).params
        values = {dimension.path: dimension.round_value(draw[dimension.path]) for dimension in dimensions}
        if values not in earlier_values:
            break
    return values


def with_failure_as_pruned(trial: FrozenTrial) -> FrozenTrial:
    """Return a failed trial as one that was pruned at once, and any other trial as it is.

    Optuna's sampler ignores a failed trial and would return to its values, but it avoids a pruned trial's.
    """
    if trial.state != TrialState.FAIL:
        return trial
    return create_trial(state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions)
