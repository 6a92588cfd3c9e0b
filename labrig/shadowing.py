"""Detecting a user's module that shadows one of labrig's packages, which have common names such as `data`."""

import importlib.util
from pathlib import Path

PACKAGES = ("concern", "data", "experiment", "structure")


def refuse_shadowing() -> None:
    """Raise an ImportError if a user's file or folder would be imported instead of a labrig package."""
    install_folder = Path(__file__).resolve().parent.parent
    for name in PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec is None:
            continue
        # A folder with no __init__.py has no origin, but has its path among the search locations.
        location = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
        if location and Path(location).resolve() != install_folder / name / "__init__.py":
            raise ImportError(
                f"{location} hides labrig's own package `{name}`. Rename it, use the `labrig` command, "
                "which works from any folder, or run `python -P`, which does not search the script's folder."
            )
