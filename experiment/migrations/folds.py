"""Finding the cross-validation folds of a run whose run.json does not list them."""

from collections.abc import Mapping
from typing import Any


def fold_paths_of_old_run(settings: Mapping[str, Any]) -> list[str]:
    """Return the paths of the settings that chose a SplitDataset's fold, given a run's settings by path.

    Earlier releases did not record them, and the run's classes cannot be imported to ask. A SplitDataset, or
    a subclass, was stored with the keys `fold`, `folds` and `part` side by side.
    """
    paths = []
    for path in settings:
        component, _, key = path.rpartition(".")
        is_split = f"{component}.folds" in settings and settings.get(f"{component}.part") in (
            "rest",
            "held_out",
        )
        if key == "fold" and is_split:
            paths.append(path)
    return paths
