"""Finding the cross-validation folds of a run whose run.json does not list them."""

from collections.abc import Mapping
from typing import Any


def fold_paths_of_old_run(settings: Mapping[str, Any]) -> list[str]:
    """Return the dotted paths of the `fold` settings of an old run's SplitDatasets.

    Earlier releases did not record these paths in run.json, and the run's classes cannot be imported to check
    them. So a SplitDataset, or a subclass, is recognised by having the keys `fold`, `folds` and `part`.

    Args:
        settings: The values of the run's config.yaml, by dotted path.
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
