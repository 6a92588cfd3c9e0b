"""Finding the components whose state goes into a checkpoint."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from concern.roles import Stateful
from experiment.checkpoints.settings import ModelSaver


def stateful_components(
    saver: ModelSaver, built: Iterable[Any], saved_elsewhere: Iterable[Any]
) -> dict[str, Stateful]:
    """Return the saver and each built component that has a state, by the name that a checkpoint gives it.

    That is its class's name, with `#1` added for the second of a class. Naming components by their place in
    the file would hand one hook's state to another when a hook is added. Objects in `saved_elsewhere`, such
    as the model's modules, are left out.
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
    return hasattr(component, "state_dict") and hasattr(component, "load_state_dict")
