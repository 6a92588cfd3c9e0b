"""A search's Optuna study.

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

RANDOM_TRIALS = 10  # before the sampler learns from the scores
UNPRUNED_TRIALS = 5  # that must have finished before any is pruned
REPEATS = 4  # of settings that were tried, before the sampler gives way to a random one


class Study:
    """It always maximises: a score is stored with its sign changed if lower is better.

    That is known only at the first validation, and a study needs its direction when it is made.
    """

    def __init__(self, folder: Path, url: str | None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.storage = open_storage(folder, url)
        self.study = optuna.create_study(
            storage=self.storage, study_name=folder.name, direction="maximize", load_if_exists=True
        )
        self.id = self.storage.get_study_id_from_name(folder.name)

    def trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False)

    def trial(self, number: int) -> FrozenTrial:
        return self.storage.get_trial(self.id_of(number))

    def id_of(self, number: int) -> int:
        return self.storage.get_trial_id_from_study_id_trial_number(self.id, number)

    def add(self, **notes: Any) -> None:
        """A running trial, whose settings are still to be chosen."""
        self.study.add_trial(create_trial(state=TrialState.RUNNING, user_attrs=notes))

    def note(self, number: int, key: str, value: Any) -> None:
        self.storage.set_trial_user_attr(self.id_of(number), key, value)

    def settings(self, number: int, dimensions: Sequence[Dimension], seed: int) -> dict[str, Any]:
        """Those of a trial by their paths, which are chosen now if they were not before."""
        stored = self.trial(number).params
        if len(stored) < len(dimensions):
            others = [one for one in self.trials() if len(one.params) == len(dimensions)]
            chosen = choose(dimensions, others, derive_seed("search", seed, number) % 2**32)
            for dimension in dimensions:
                if dimension.path not in stored:
                    kind = distribution(dimension)
                    value = kind.to_internal_repr(chosen[dimension.path])
                    self.storage.set_trial_param(self.id_of(number), dimension.path, value, kind)
        return self.trial(number).params

    def report(self, number: int, validation: int, value: float) -> None:
        """Trials are compared at their nth validations, since their steps may differ in size."""
        if validation not in self.trial(number).intermediate_values:
            self.storage.set_trial_intermediate_value(self.id_of(number), validation, value)

    def is_poor(self, number: int, validation: int, is_first_look: bool) -> bool:
        """A trial must beat the median once, and later only the worst.

        Scores are noisy, so a good trial that met the median at every validation would lose at some.
        """
        trial = self.trial(number)
        if trial.last_step != validation:  # a resumed trial repeats validations that it has passed
            return False
        pruner = MedianPruner(UNPRUNED_TRIALS) if is_first_look else PercentilePruner(100, UNPRUNED_TRIALS)
        return bool(pruner.prune(self.study, trial))

    def end(self, number: int, state: TrialState, value: float | None = None) -> None:
        self.study.tell(number, value, state)


def distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.kind == "choice":
        return CategoricalDistribution(dimension.values)
    low, high = dimension.values
    if dimension.is_whole:
        return IntDistribution(low, high, log=dimension.kind == "logint")
    return FloatDistribution(low, high, log=dimension.kind == "log")


def choose(dimensions: Sequence[Dimension], others: list[FrozenTrial], seed: int) -> dict[str, Any]:
    """Settings that none of the `others` had, since a repeat would only give the same bits."""
    scratch = optuna.create_study(
        direction="maximize", sampler=TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    )
    scratch.add_trials(map(as_evidence, others))
    distributions = {one.path: distribution(one) for one in sorted(dimensions, key=lambda one: one.path)}
    tried = [trial.params for trial in others]
    for attempt in range(REPEATS + 20 * len(tried) + 1):
        if attempt == REPEATS:
            scratch = optuna.create_study(sampler=RandomSampler(seed))
        drawn = scratch.ask(distributions).params
        chosen = {one.path: one.rounded(drawn[one.path]) for one in dimensions}
        if chosen not in tried:
            break
    return chosen


def as_evidence(trial: FrozenTrial) -> FrozenTrial:
    """The sampler ignores a failed trial, and would return to it. It avoids one that was pruned at once."""
    if trial.state != TrialState.FAIL:
        return trial
    return create_trial(state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions)
