"""Comparing the code that a run was trained with to the files that its project has today."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from concern.config.modules import would_import_other_code
from concern.config.saved_code import SavedCode
from concern.errors import InputError
from concern.files import display_path
from experiment.migrations.runs import infer_code_record
from experiment.provenance.code_folder import read_code, secret_variables
from experiment.provenance.code_secrets import read_if_unchanged
from experiment.provenance.record import Code, MadeFrom
from experiment.run.folder import saved_config
from experiment.run.moving import Relocation, absolute_paths_in

CodeChoice = Literal["saved", "current"]
CURRENT_CODE_ADVICE = 'to run today\'s code, add --code current, or `code="current"` in Python'


@dataclass(frozen=True)
class RunCode:
    """The user's code that one launch (or resume) of a run used, and how today's files compare with it.

    Args:
        run: The run's folder.
        made_from: What that launch recorded, including the hashes of its Python files.
        edited: The names of those files that have since been changed or deleted in the project.
        saved: The run's copy of the code, to import instead of the project's files. It is None if the copy is
            lost. It is also None if the project's files are the same, so that labrig and the user's own
            imports get the same class objects.
    """

    run: Path
    made_from: MadeFrom
    edited: list[str] = field(default_factory=list)
    saved: SavedCode | None = None

    @classmethod
    def find(cls, run: Path, made_from: MadeFrom) -> "RunCode":
        """Compare the code that `made_from` records with today's files, and find the run's copy if needed."""
        code = made_from.code or inferred_code(run)
        relocate = Relocation(run)
        paths = {name: Path(relocate(path)) for name, path in code.paths.items() if name in code.files}
        edited = [name for name, path in paths.items() if read_if_unchanged(path, code.files[name]) is None]
        moved_code = replace(code, paths={name: str(path) for name, path in paths.items()})
        copy = read_code(run, moved_code) if code.digest else None
        if copy is None:
            return cls(run, made_from, edited)
        folder, contents = copy
        if not (edited or would_import_other_code(paths, contents)):
            return cls(run, made_from)
        old_paths = {name: Path(code.paths[name]) for name in paths}
        return cls(run, made_from, edited, SavedCode(folder, contents, paths, old_paths))

    def describe_edits(self) -> str:
        """Return a clause for messages, such as "net.py has changed since <run> was trained"."""
        verb = "has" if len(self.edited) == 1 else "have"
        return f"{', '.join(self.edited)} {verb} changed since {display_path(self.run)} was trained"

    def require_copy(self) -> None:
        """Raise InputError if the recorded code is neither in the project nor in the run folder."""
        if self.edited and self.made_from.code and not self.saved:
            problem = "is missing or was edited too"
            if variables := secret_variables(self.run):
                problem = f"needs the secrets that it had, in the environment as {', '.join(variables)}"
            raise InputError(
                f"{self.describe_edits()}, and the run's own copy {problem}; {CURRENT_CODE_ADVICE}"
            )


def inferred_code(run: Path) -> Code:
    """Return the hashes of the code that a run saved, for a run of an earlier release, which recorded none.

    The overall `digest` is empty if the run saved several versions of a file.
    """
    return Code(**infer_code_record(run, absolute_paths_in(saved_config(run))))
