"""Which settings mattered, by Optuna's PED-ANOVA: how far the best runs' values stand out."""

import warnings
from collections.abc import Sequence
from typing import Any

from concern.extras import require
from experiment.reporting.charts import spans_decades
from experiment.run.metrics import is_number

BEST_SHARE = 0.25
FEWEST_RUNS = 8
FEW_VALUES = 5  # as on a grid, where each value is a level of its own


def importances(columns: dict[str, Sequence[Any]], merits: Sequence[float]) -> dict[str, float]:
    """Shares that add up to 1, the largest first. A column has a number or text for each run."""
    optuna = require("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds = optuna.distributions

    def distribution(values: Sequence[Any]) -> Any:
        if len(set(values)) > FEW_VALUES and all(map(is_number, values)):
            return kinds.FloatDistribution(
                min(values), max(values), log=spans_decades(min(values), max(values))
            )
        return kinds.CategoricalDistribution(list(dict.fromkeys(values)))

    distributions = {path: distribution(values) for path, values in columns.items()}
    study = optuna.create_study(direction="maximize")
    for index, merit in enumerate(merits):
        settings = {path: values[index] for path, values in columns.items()}
        study.add_trial(optuna.trial.create_trial(params=settings, distributions=distributions, value=merit))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=BEST_SHARE)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
