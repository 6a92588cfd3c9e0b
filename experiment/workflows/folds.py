"""The cross-validation folds that an experiment holds out."""

from concern.config.plan import calls_in
from data.splitting import SplitDataset
from experiment.config import ExperimentConfig


def folds_of(config: ExperimentConfig) -> dict[str, int]:
    """Return the `fold` of each SplitDataset in the experiment, by that setting's dotted path.

    A subclass of SplitDataset counts too, and an argument called `fold` of any other component does not.
    """
    folds = {}
    for call in calls_in(config.document.plan):
        is_split = isinstance(call.component, type) and issubclass(call.component, SplitDataset)
        if is_split and call.arguments.get("fold") is not None:
            folds[".".join([*call.path, "fold"])] = call.arguments["fold"]
    return folds
