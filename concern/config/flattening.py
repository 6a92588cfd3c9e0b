"""Listing the settings of a resolved experiment by their dotted paths."""

from collections.abc import Iterator
from typing import Any

from concern.nested import leaves


def flatten_settings(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield `(dotted path, value)` for each setting in a loaded config.yaml, such as `("train.epochs", 5)`.

    `path` is "" if `value` is the whole file, and otherwise the dotted path of `value`. The paths inside a
    `define` entry start with the entry's name, as in an override. A list of scalars counts as one setting.
    """
    for keys, setting in leaves(value, is_setting, (path,) if path else ()):
        match keys:
            case ("define", int(), "name"):
                continue
            case ("define", int(position), str(), *_) if not path:
                keys = (value["define"][position].get("name", ""), *keys[2:])
        yield ".".join(map(str, keys)), setting


def is_setting(value: Any) -> bool:
    """Return whether `value` is a single setting (a scalar or a flat list), not a dict or a nested list."""
    if isinstance(value, list):
        return not any(isinstance(item, dict | list) for item in value)
    return not isinstance(value, dict)
