"""The values of the settings that an experiment file leaves out, for `compare` to select runs by."""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from concern.config.nodes import KeyPath
from concern.config.plan import Call, calls_in
from concern.config.signature import signature_of
from concern.masking import mask
from concern.secrets import is_secret


def default_settings(plan: Call) -> dict[str, Any]:
    """Return the default of each argument that the plan does not give, by its dotted path.

    Only numbers, texts, truth values, None and lists of those are included, and no secret.
    """
    defaults: dict[str, Any] = {}
    for call in calls_in(plan):
        if call.ready_made is None:
            for name, parameter in signature_of(call.component).parameters.items():
                if name not in call.arguments and not parameter.is_required:
                    defaults |= dict(plain_values((*call.path, name), parameter.default))
    return defaults


def plain_values(path: KeyPath, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield `(dotted path, value)` for a plain value, or for each plain field of a dataclass."""
    if is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from plain_values((*path, field.name), getattr(value, field.name, ...))
        return
    value = value.value if isinstance(value, Enum) else value
    is_list = isinstance(value, list | tuple)
    if all(is_plain(path[-1], item) for item in (value if is_list else [value])):
        yield ".".join(path), list(value) if is_list else value


def is_plain(name: str, value: Any) -> bool:
    """Return whether JSON can hold the value of the setting `name`, and it is no secret."""
    if isinstance(value, str):
        return not is_secret(name, value) and mask(value) == value
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
