"""Taking a part out of a resolved experiment, with the definitions that it refers to."""

from itertools import count
from typing import Any

from concern.config import limits
from concern.config.syntax import REFERENCE
from concern.errors import InputError


def inlined(experiment: dict[str, Any]) -> dict[str, Any]:
    """With each `^name` replaced by its definition."""
    definitions = {one.pop("name"): one for one in experiment.pop("define", ())}
    visits = count()

    def inline(value: Any) -> Any:
        if next(visits) > 2 * limits.VALUES:
            raise InputError(f"the experiment expands to more than {limits.VALUES:,} values")
        if isinstance(value, dict):
            return {key: inline(item) for key, item in value.items()}
        if isinstance(value, list):
            return [inline(item) for item in value]
        found = REFERENCE.fullmatch(value) if isinstance(value, str) else None
        return inline(definitions[found[2]]) if found and found[1] == "^" else value

    return inline(experiment)
