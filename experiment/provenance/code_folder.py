"""The copies of the user's code in a run folder: `code/`, and `code_<digest>/` for each later version."""

import logging
from collections.abc import Mapping
from pathlib import Path

from concern.files import atomically
from experiment.provenance.code_secrets import variables_in, with_secrets, without_secrets
from experiment.provenance.record import Code

log = logging.getLogger("labrig")

FIRST_FOLDER = "code"


def later_folder(run: Path, code: Code) -> Path:
    """Return the run's folder `code_<digest>`, for code that was edited after the run's first launch."""
    return run / f"{FIRST_FOLDER}_{code.digest[:12]}"


def save_code(run: Path, code: Code, contents: Mapping[str, bytes]) -> Path:
    """Copy the user's Python files into the run folder, unless this version is there. Return their folder.

    `code` lists the files with their hashes, and `contents` has their bytes by name. A secret that is typed
    in a file is replaced by a placeholder.
    """
    if saved := read_code(run, code):
        folder = saved[0]
        folder.mkdir(exist_ok=True)
        return folder
    folder = later_folder(run, code) if (run / FIRST_FOLDER).exists() else run / FIRST_FOLDER
    for name, content in contents.items():
        copy = without_secrets(name, content)
        if copy != content:
            log.warning(
                f"{name} seems to hold a secret, which the run's copy leaves out; take it from the "
                f"environment. If the file loses it, that copy needs {', '.join(variables_in(copy))}"
            )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomically(folder / name) as file:
            file.write(copy)
    return folder


def read_code(run: Path, code: Code) -> tuple[Path, dict[str, bytes]] | None:
    """Return `(folder, bytes by file name)` for the run's saved copy of the Python files that `code` lists.

    Return None if the copy of any file is missing or was edited, or if a secret of it cannot be found.
    """
    for folder in (run / FIRST_FOLDER, later_folder(run, code)):
        contents = {name: read_copy(folder, name, code) for name in code.files}
        if None not in contents.values():
            return folder, {name: content or b"" for name, content in contents.items()}
    return None


def read_copy(folder: Path, name: str, code: Code) -> bytes | None:
    """Return the file `name` of `code` from its copy in `folder`, with its secrets put back, or None."""
    try:
        content = (folder / name).read_bytes()
    except (OSError, ValueError):
        return None
    return with_secrets(content, code.files[name], Path(code.paths[name]) if name in code.paths else None)


def secret_variables(run: Path) -> list[str]:
    """Return the environment variables that the placeholders in a run's saved code name."""
    files = run.glob(f"{FIRST_FOLDER}*/**/*.py")
    return sorted({variable for file in files for variable in variables_in(file.read_bytes())})


def copies_of(run: Path, file: Path) -> list[Path]:
    """Return the paths of all the versions of the user's Python file `file` that the run has saved."""
    return [
        copy
        for folder in run.glob(f"{FIRST_FOLDER}*")
        for copy in folder.rglob("*.py")
        if file.as_posix().endswith(f"/{copy.relative_to(folder).as_posix()}")
    ]
