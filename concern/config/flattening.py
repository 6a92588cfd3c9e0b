"""A resolved experiment as a flat list of settings."""

from collections.abc import Iterator
from typing import Any


def flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if path == "define" and isinstance(value, list) and all(isinstance(one, dict) for one in value):
        for definition in value:
            name = definition.pop("name", "")
            yield from flattened(definition, f"{name}.")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{path.removesuffix('.')}.{key}" if path else str(key))
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        yield from flattened(dict(enumerate(value)), path)
    else:
        yield path, value
