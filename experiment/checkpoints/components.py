"""Finding the components whose state goes into a checkpoint."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from concern.roles import Stateful
from experiment.checkpoints.settings import ModelSaver

ATTRIBUTES_SUFFIX = " (attributes)"  # This ends the key of a hook that has no `state_dict`.


def stateful_components(
    saver: ModelSaver, built: Iterable[Any], saved_elsewhere: Iterable[Any]
) -> dict[str, Stateful]:
    """Return the components whose `state_dict` a checkpoint stores, by the key under which it stores each.

    The key is the class name, with `#1` added for the second instance of a class. Keys based on the position
    in the experiment file would give one hook's state to another when a hook is added.

    Args:
        saver: The `train.model_saver` section, whose state is the best score so far.
        built: The run's other components. Those without `state_dict` and `load_state_dict` are skipped.
        saved_elsewhere: Objects to skip because the checkpoint has them already, such as the model's modules.
    """
    seen_ids = {id(component) for component in saved_elsewhere}
    counts: Counter[str] = Counter()
    components = {}
    for component in [saver, *built]:
        if id(component) in seen_ids or not is_stateful(component):
            continue
        seen_ids.add(id(component))
        name = "ModelSaver" if component is saver else type(component).__name__
        components[f"{name}#{counts[name]}" if counts[name] else name] = component
        counts[name] += 1
    return components


def is_stateful(component: Any) -> bool:
    try:
        return hasattr(component, "state_dict") and hasattr(component, "load_state_dict")
    except KeyError:  # Some dicts look up a missing attribute among their keys.
        return False
