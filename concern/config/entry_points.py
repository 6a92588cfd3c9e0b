"""The entry points through which installed packages offer components and tasks."""

import sys
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

COMPONENTS_GROUP = "labrig.components"
TASKS_GROUP = "labrig.tasks"


def installed_entry_points(group: str) -> dict[str, "EntryPoint"]:
    """Return the entry points in COMPONENTS_GROUP or TASKS_GROUP by name, without importing their modules."""
    # `read_entry_points` caches its result by these arguments. Installing a package changes the modification
    # time of site-packages, which invalidates that cache.
    sites = [Path(folder) for folder in sys.path if str(folder).endswith("-packages")]
    change_times = tuple(site.stat().st_mtime_ns for site in sites if site.exists())
    return read_entry_points(tuple(sys.path), change_times)[group]


@lru_cache(1)
def read_entry_points(*cache_key: object) -> dict[str, dict[str, "EntryPoint"]]:
    """Return labrig's entry points by group and then by name, cached until `cache_key` changes.

    Reading every package's entry points takes half the time of a config check, and a sweep checks the config
    of each of its runs.
    """
    from importlib.metadata import entry_points  # Importing it would slow down every `--help`.

    all_points = entry_points()
    return {
        group: {point.name: point for point in all_points.select(group=group)}
        for group in (COMPONENTS_GROUP, TASKS_GROUP)
    }
