"""Resolved experiments, setting by setting."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

# Settings that change no result. Those of the flags in `cmd` that do are also in their own place.
INCIDENTAL = re.compile(r"(.*\.)?num_workers|train\.time_limit|(cmd|logger)\..*")


def differences(old: str, new: str) -> list[str]:
    """What changed between two resolved experiments."""
    before, after = (
        {path: str(one) for path, one in flattened(yaml.safe_load(text), "")} for text in (old, new)
    )
    return [
        f"{path}: {before.get(path, '(not set)')} → {after.get(path, '(not set)')}"
        for path in before | after
        if before.get(path) != after.get(path)
    ]


def flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if path == "define":
        for definition in value:
            name = definition.pop("name")
            yield from flattened(definition, f"{name}.")
    elif isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(one, dict | list) for one in value)
    ):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(item, f"{path.removesuffix('.')}.{key}" if path else str(key))
    else:
        yield path, value
