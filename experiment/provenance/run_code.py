"""The code that a run was trained with, set against the files that its project has today."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from concern.config.modules import would_import_other_code
from concern.config.saved_code import SavedCode
from concern.errors import InputError
from concern.files import display_path
from experiment.migrations.runs import infer_code_record
from experiment.provenance.code_folder import read_code, read_if_unchanged
from experiment.provenance.record import Code, MadeFrom
from experiment.run.folder import saved_config
from experiment.run.moving import Relocation, absolute_paths_in

CodeChoice = Literal["saved", "current"]
CURRENT_CODE_ADVICE = 'to run today\'s code, add --code current, or `code="current"` in Python'


@dataclass(frozen=True)
class RunCode:
    """One start of a run, as a later command finds it.

    Args:
        edited: The names of the start's Python files that the project has since changed or lost.
        saved: The run's copy of the code. It is None if the copy is lost, or if importing the project's files
            gives the same code, since their classes are then those that the user's own imports give.
    """

    run: Path
    made_from: MadeFrom
    edited: list[str] = field(default_factory=list)
    saved: SavedCode | None = None

    @classmethod
    def find(cls, run: Path, made_from: MadeFrom) -> "RunCode":
        """Compare the code of the start that `made_from` describes with the project's files."""
        code = made_from.code or inferred_code(run)
        relocate = Relocation(run)
        paths = {name: Path(relocate(path)) for name, path in code.paths.items() if name in code.files}
        edited = [name for name, path in paths.items() if read_if_unchanged(path, code.files[name]) is None]
        copy = read_code(run, code) if code.digest else None
        if copy is None:
            return cls(run, made_from, edited)
        folder, contents = copy
        if not (edited or would_import_other_code(paths, contents)):
            return cls(run, made_from)
        old_paths = {name: Path(code.paths[name]) for name in paths}
        return cls(run, made_from, edited, SavedCode(folder, contents, paths, old_paths))

    def describe_edits(self) -> str:
        """Return the start of a message that names the edited files."""
        verb = "has" if len(self.edited) == 1 else "have"
        return f"{', '.join(self.edited)} {verb} changed since {display_path(self.run)} was trained"

    def require_copy(self) -> None:
        """Raise InputError if the recorded code is neither in the project nor in the run folder."""
        if self.edited and self.made_from.code and not self.saved:
            raise InputError(
                f"{self.describe_edits()}, and the run's own copy is missing or was edited too; "
                f"{CURRENT_CODE_ADVICE}"
            )


def inferred_code(run: Path) -> Code:
    """Return the code of a run that has no record of it. The digest is empty if the run had several."""
    return Code(**infer_code_record(run, absolute_paths_in(saved_config(run))))
