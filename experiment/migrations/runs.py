"""Upgrading a run's run.json to the current layout, as it is read.

Its key `format` numbers the layout. Every release so far has written format 1, and the same rows in
metrics.jsonl, so there is nothing to convert yet. The first conversion belongs in `upgrade_run_info`.
"""

import hashlib
import re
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


def infer_code_record(run: Path, named_files: list[str]) -> dict[str, Any]:
    """Return the record of code for a run from before `made_from`, as far as its `code/` folder tells.

    Such a run saved an edited `parts.py` as `parts~2.py` at a resume, and no checkpoint says which of the two
    wrote it. The record then has the last version of each file, and an empty `digest`. `named_files`
    are the absolute paths in the run's config.yaml.
    """
    files: dict[str, str] = {}
    copies = sorted((run / "code").rglob("*.py"), key=lambda copy: (len(copy.name), copy))
    for copy in copies:
        name = re.sub(r"~\d+\.py$", ".py", copy.relative_to(run / "code").as_posix())
        files[name] = hashlib.sha256(copy.read_bytes()).hexdigest()
    # The run saved the files that its config.yaml names, and the modules imported from the same folders.
    paths: dict[str, str] = {}
    roots = []
    for file in named_files:
        if names := [name for name in files if Path(file).as_posix().endswith(f"/{name}")]:
            name = max(names, key=len)
            paths[name] = file
            roots.append(Path(file).parents[name.count("/")])
    for name in files if roots else ():
        places = [root / name for root in roots]
        paths.setdefault(name, str(next(filter(Path.exists, places), places[0])))
    return {"digest": "unrecorded" if len(files) == len(copies) else "", "files": files, "paths": paths}
