"""Estimating hyperparameter importance with Optuna's PED-ANOVA, which looks at the best runs' settings."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from concern.extras import require
from experiment.reporting.charts import spans_decades
from experiment.run.metrics import is_number

TOP_FRACTION = 0.25  # This fraction of the runs counts as the best.
MIN_RUNS = 8
MAX_CATEGORICAL_VALUES = 5  # A numeric setting with no more distinct values, as on a grid, is categorical.


def setting_importances(
    columns: Mapping[str, Sequence[Any]], objectives: Sequence[float]
) -> dict[str, float]:
    """Return how much each setting mattered for the score, as fractions that add up to 1, the largest first.

    Args:
        columns: For each setting's dotted path, its value in every run, as a number or a string.
        objectives: Each run's score, where higher is better.
    """
    optuna = require("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def distribution_of(values: Sequence[Any]) -> Any:
        """Return a setting's Optuna distribution: continuous for many distinct numbers, else categorical."""
        if len(set(values)) > MAX_CATEGORICAL_VALUES and all(map(is_number, values)):
            low, high = min(values), max(values)
            return optuna.distributions.FloatDistribution(low, high, log=spans_decades(low, high))
        return optuna.distributions.CategoricalDistribution(list(dict.fromkeys(values)))

    distributions = {path: distribution_of(values) for path, values in columns.items()}
    study = optuna.create_study(direction="maximize")
    for index, objective in enumerate(objectives):
        settings = {path: values[index] for path, values in columns.items()}
        study.add_trial(
            optuna.trial.create_trial(params=settings, distributions=distributions, value=objective)
        )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=TOP_FRACTION)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
