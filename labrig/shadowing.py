"""labrig's packages have plain names, which a script's own folder can hide."""

import importlib.util
from pathlib import Path

PACKAGES = ("concern", "data", "experiment", "structure")


def refuse_shadowing() -> None:
    home = Path(__file__).resolve().parent.parent
    for name in PACKAGES:
        spec = importlib.util.find_spec(name)
        found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        if found and Path(found).resolve() != home / name / "__init__.py":
            raise ImportError(
                f"{found} hides labrig's own package `{name}`. Rename it, use the `labrig` command, "
                "which works from any folder, or run `python -P`, which does not search the script's folder."
            )
