"""Where the `**kwargs` of torchmetrics' classes go, so that a misspelt key is found before one is built."""

import inspect
import sys
from typing import Any

TASKS = ("Binary", "Multiclass", "Multilabel")
# What these classes take out of `**kwargs` by hand, with the types.
TAKEN_BY_HAND: dict[str, dict[str, Any]] = {
    "Metric": {
        **dict.fromkeys(
            ("compute_on_cpu", "compute_with_cache", "dist_sync_on_step", "sync_on_compute"), bool
        ),
        **dict.fromkeys(("process_group", "dist_sync_fn", "distributed_available_fn"), Any),
    },
    **{f"{task}StatScores": {"zero_division": float} for task in TASKS},
}


def is_torchmetrics(component: Any) -> bool:
    return inspect.isclass(component) and component.__module__.startswith("torchmetrics.")


def task_classes(wrapper: type) -> list[type]:
    """The classes among which a wrapper such as `Accuracy` chooses by its `task`."""
    module = vars(sys.modules[wrapper.__module__])
    names = [task + wrapper.__name__ for task in TASKS]
    return [module[name] for name in names if name in module]


def receivers(component: Any) -> list[type] | None:
    """The classes whose arguments the component's `**kwargs` may hold. None if they may hold anything."""
    # The exception hands its keywords on to a function of the user's.
    if not is_torchmetrics(component) or "PermutationInvariantTraining" in component.__name__:
        return None
    bases = [base for one in (component, *task_classes(component)) for base in one.__mro__]
    return [base for base in dict.fromkeys(bases) if is_torchmetrics(base)]
