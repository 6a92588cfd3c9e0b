"""Resolved experiments, setting by setting."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from concern.config.flattening import flattened

# Settings that change no result. `cmd` holds the flags; a flag that matters also sets a key outside it.
INCIDENTAL = re.compile(r"(.*\.)?num_workers|train\.time_limit|(cmd|logger)\..*")


def settings_of(config_text: str, relocate: Callable[[str], str] = str) -> dict[str, str]:
    """Each value of a resolved experiment, as text, by its dotted path. `relocate` may change any text."""

    def relocated(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(relocated, value))
        return relocate(value) if isinstance(value, str) else value

    return {path: str(relocated(value)) for path, value in flattened(yaml.safe_load(config_text), "")}


def essential_settings(config_text: str, relocate: Callable[[str], str] = str) -> list[tuple[str, str]]:
    """The settings that can change a result, in a fixed order."""
    return sorted(
        item for item in settings_of(config_text, relocate).items() if not INCIDENTAL.fullmatch(item[0])
    )


def differences(old: str, new: str) -> list[str]:
    """What changed between two resolved experiments."""
    before, after = settings_of(old), settings_of(new)
    return [
        f"{path}: {before.get(path, '(not set)')} → {after.get(path, '(not set)')}"
        for path in before | after
        if before.get(path) != after.get(path)
    ]
