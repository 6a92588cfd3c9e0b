"""Upgrading a run's run.json to the current layout, as it is read.

Its key `format` numbers the layout. Every release so far has written format 1, and the same rows in
metrics.jsonl, so there is nothing to convert yet. The first conversion belongs in `upgrade_run_info`.
"""

from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import display_path

RUN_INFO_FORMAT = 1


class NewerRunInfo(InputError):
    """A run.json was written by a later release, whose keys may mean something else."""


def upgrade_run_info(info: dict[str, Any], file: Path) -> dict[str, Any]:
    """Check the format of a run.json, and return its values. Raise NewerRunInfo if a newer labrig wrote it.

    There has been only one format so far, so nothing is converted yet.
    """
    stored_format = info.get("format")  # The file may have been edited, so any key can be missing.
    if isinstance(stored_format, int) and stored_format > RUN_INFO_FORMAT:
        raise NewerRunInfo(
            f"{display_path(file)} has format {stored_format}, from a newer labrig; upgrade to open it"
        )
    return info
