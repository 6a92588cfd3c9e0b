"""Names for the values inside a batch or a prediction."""

from collections.abc import Iterable

from concern.nested import KeyPath


def name_for_path(path: KeyPath, default: str) -> str:
    """Return a dotted name, such as `image` or `views.0`, for a key path into a batch or a prediction.

    A path that does not start with a string gets `default` in front. With the default `output`, `()` gives
    `output` and `(1,)` gives `output.1`.
    """
    keys = path if path and isinstance(path[0], str) else (default, *path)
    return ".".join(map(str, keys))


def make_unique(names: Iterable[str]) -> list[str]:
    """Return the names in order, with `_2`, `_3` and so on appended to repeated names."""
    unique_names: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate in unique_names:
            number += 1
            candidate = f"{name}_{number}"
        unique_names.append(candidate)
    return unique_names
