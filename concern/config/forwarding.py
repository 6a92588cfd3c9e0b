"""Finding the keys that torchmetrics classes accept through `**kwargs`, so that a typo is reported."""

import inspect
import sys
from typing import Any

TASK_PREFIXES = ("Binary", "Multiclass", "Multilabel")
# These classes pop the following keys from `**kwargs`, so their signatures do not show them.
POPPED_KEYWORDS: dict[str, dict[str, Any]] = {
    "Metric": {
        **dict.fromkeys(
            ("compute_on_cpu", "compute_with_cache", "dist_sync_on_step", "sync_on_compute"), bool
        ),
        **dict.fromkeys(("process_group", "dist_sync_fn", "distributed_available_fn"), Any),
    },
    **{f"{task}StatScores": {"zero_division": float} for task in TASK_PREFIXES},
}


def is_torchmetrics(component: Any) -> bool:
    """Return whether `component` is a class that torchmetrics itself defines."""
    return inspect.isclass(component) and component.__module__.startswith("torchmetrics.")


def task_classes(wrapper: type) -> list[type]:
    """Return the classes that a torchmetrics wrapper such as `Accuracy` selects with its `task` argument.

    For `Accuracy` they are BinaryAccuracy, MulticlassAccuracy and MultilabelAccuracy.
    """
    module_members = vars(sys.modules[wrapper.__module__])
    names = [task + wrapper.__name__ for task in TASK_PREFIXES]
    return [module_members[name] for name in names if name in module_members]


def keyword_receivers(component: Any) -> list[type] | None:
    """Return the classes to which a torchmetrics class may forward its `**kwargs`.

    They are its bases and its task-specific classes. The result is None if the accepted keys cannot be known,
    as for any class from outside torchmetrics.
    """
    # PermutationInvariantTraining forwards its keywords to a user's function.
    if not is_torchmetrics(component) or "PermutationInvariantTraining" in component.__name__:
        return None
    bases = [base for cls in (component, *task_classes(component)) for base in cls.__mro__]
    return [base for base in dict.fromkeys(bases) if is_torchmetrics(base)]
