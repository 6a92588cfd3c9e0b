"""Listing the settings of a resolved experiment by their dotted paths."""

from collections.abc import Iterator
from typing import Any

from concern.nested import leaves


def flatten_settings(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each setting in a loaded config.yaml, or in its part at `path`.

    The paths of a definition start with its name, as in an override. A list of plain values is one setting.
    """
    for keys, setting in leaves(value, is_setting, (path,) if path else ()):
        match keys:
            case ("define", int(), "name"):
                continue
            case ("define", int(position), str(), *_) if not path:
                keys = (value["define"][position].get("name", ""), *keys[2:])
        yield ".".join(map(str, keys)), setting


def is_setting(value: Any) -> bool:
    """Return whether `value` is a single setting, which is anything but a mapping or a list of containers."""
    if isinstance(value, list):
        return not any(isinstance(item, dict | list) for item in value)
    return not isinstance(value, dict)
