"""Taking turns in creating a store that several runs share, such as MLflow's or Optuna's database."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from urllib.parse import unquote

from concern.files import locking


def sqlite_folder(url: str) -> Path | None:
    """Return the folder of the database at a URL such as `sqlite:///a.db`, or None for any other URL."""
    scheme, _, path = url.partition(":///")
    if scheme.partition("+")[0] != "sqlite":
        return None
    return Path(unquote(path.partition("?")[0]).removeprefix("file:")).parent


def taking_turns(folder: Path | None) -> AbstractContextManager[None]:
    """Return a context in which to open a store, which only one command at a time enters for this folder.

    The first command to open a database creates its tables, and a second one that came meanwhile would fail
    or damage them. Nothing is locked if `folder` is None or cannot be written.
    """
    return locking(folder) if folder and os.access(folder, os.W_OK) else nullcontext()
