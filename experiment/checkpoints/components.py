"""Finding the components that have a state of their own to save."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from concern.roles import Stateful
from experiment.checkpoints.settings import ModelSaver


def stateful_components(
    saver: ModelSaver, built: Iterable[Any], saved_elsewhere: Iterable[Any]
) -> dict[str, Stateful]:
    """Each under its class's name rather than its place, so that adding a hook shifts no other's state."""
    seen = {id(component) for component in saved_elsewhere}
    counts: Counter[str] = Counter()
    components = {}
    for component in [saver, *built]:
        if id(component) in seen or not is_stateful(component):
            continue
        seen.add(id(component))
        name = "ModelSaver" if component is saver else type(component).__name__
        components[f"{name}#{counts[name]}" if counts[name] else name] = component
        counts[name] += 1
    return components


def is_stateful(component: Any) -> bool:
    return hasattr(component, "state_dict") and hasattr(component, "load_state_dict")
