"""Names for the values inside a batch or a prediction."""

from collections.abc import Iterable

from concern.nested import KeyPath


def name_for_path(path: KeyPath, default: str) -> str:
    """Return a dotted name such as `image` or `views.0`.

    A path that starts with no key gets `default` in front.
    """
    keys = path if path and isinstance(path[0], str) else (default, *path)
    return ".".join(map(str, keys))


def make_unique(names: Iterable[str]) -> list[str]:
    """Return the names in order, with `_2`, `_3` and so on after each one that has come before."""
    unique_names: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate in unique_names:
            number += 1
            candidate = f"{name}_{number}"
        unique_names.append(candidate)
    return unique_names
