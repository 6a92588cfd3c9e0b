"""A run's config.yaml holds absolute paths. These follow a project that was moved or copied with its runs."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from experiment.run.differences import essential_settings
from experiment.run.folder import saved_config, saved_value
from experiment.run.info import read_info


class Relocation:
    """Gives the text of a saved value as it is today. The project is where the run was started from."""

    def __init__(self, run: Path) -> None:
        info = read_info(run)
        starts = reversed([info, *info.get("resumed", [])])
        self.old_projects = [Path(one["working_directory"]) for one in starts if one.get("working_directory")]
        self.old_save_root = saved_value(run, "logger.log_dir") or "workspace"
        self.save_root = run.parent.parent

    def __call__(self, text: str) -> str:
        file, suffix, name = text.partition(".py:")  # a class may be named as `/nets.py:Net`
        if not Path(file).is_absolute():
            return text
        path = Path(f"{file}.py" if suffix else file)
        found = next(filter(os.path.exists, self.places_for(path)), None)
        if found is None:
            return text
        return f"{found}:{name}" if suffix else str(found)

    def places_for(self, path: Path) -> Iterator[Path]:
        for old in self.old_projects:
            if old not in path.parents:
                continue
            if new := self.new_project(old):
                yield new / path.relative_to(old)
            if not os.path.lexists(path):
                yield Path.cwd() / path.relative_to(old)

    def new_project(self, old: Path) -> Path | None:
        """The folder that holds the save root as `old` did, if that is now another."""
        old_root = old / self.old_save_root
        if not old_root.is_relative_to(old) or old_root.resolve() == self.save_root.resolve():
            return None
        inner = old_root.relative_to(old)
        folders = (self.save_root, *self.save_root.parents)
        return next((folder for folder in folders if folder / inner == self.save_root), None)


def has_settings_of(run: Path, config_text: str, but: str | None = None) -> bool:
    """Whether the run was made with this resolved experiment, wherever its project was then."""

    def settings(text: str, relocate: Callable[[str], str] = str) -> list[tuple[str, str]]:
        return [item for item in essential_settings(text, relocate) if item[0] != but]

    saved = saved_config(run)
    return bool(saved) and settings(config_text) in (settings(saved), settings(saved, Relocation(run)))
