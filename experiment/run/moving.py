"""Making the absolute paths in a run's config.yaml follow a project that was moved or copied."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from glob import glob
from pathlib import Path

import yaml

from concern.config.plan import Call, calls_in, written_paths
from concern.config.secret_values import SECRET_PLACEHOLDER
from concern.nested import leaves
from experiment.run.differences import essential_settings
from experiment.run.folder import saved_config, saved_value
from experiment.run.info import read_info


class Relocation:
    """A callable that maps an absolute path in a run's config.yaml to its location after the project moved.

    A project is the working directory from which the run was started or resumed. If the project was moved or
    copied together with its save root, the folder of all runs, then paths inside it are mapped to the new
    folder.
    """

    def __init__(self, run: Path) -> None:
        """Read where the run in the folder `run` was started and saved, to detect a moved project."""
        self.run = run
        info = read_info(run)
        starts = reversed([info, *info.get("resumed", [])])
        self.old_projects = [
            Path(start["working_directory"]) for start in starts if start.get("working_directory")
        ]
        self.old_save_root = saved_value(run, "logger.log_dir") or "workspace"
        self.save_root = run.parent.parent

    def __call__(self, text: str) -> str:
        """Return where a saved file path is now. Any other string, or an unmoved path, stays as it is."""
        file, separator, class_name = text.partition(".py:")  # A class may be named as `/nets.py:Net`.
        if not Path(file).is_absolute():
            return text
        for path in self.candidates_for(Path(f"{file}.py" if separator else file)):
            if os.path.exists(path):  # noqa: PTH110 - Path.exists raises an error for text that is too long.
                return f"{path}:{class_name}" if separator else str(path)
        return text

    def project(self) -> Path | None:
        """Return where the working directory of the run's last start is now, or None if it is gone.

        The folder around a moved save root is the project only if a file that the run names came along.
        """
        if not self.old_projects:
            return None
        old_project = self.old_projects[0]
        if new_project := self.find_new_project(old_project):
            command = read_info(self.run).get("command", [])
            for text in (*command, *absolute_paths_in(saved_config(self.run))):
                path = old_project / text
                if old_project not in path.parents or path.is_relative_to(old_project / self.old_save_root):
                    continue
                if os.path.isfile(new_project / path.relative_to(old_project)):  # noqa: PTH113
                    return new_project
        return old_project if os.path.isdir(old_project) else None  # noqa: PTH112 - Path may raise an error.

    def candidates_for(self, path: Path) -> Iterator[Path]:
        """Yield the places to which a path inside an old project may have moved, the likeliest first.

        Those are the project's new folder and, if `path` no longer exists, the working directory.
        """
        for old_project in self.old_projects:
            if old_project not in path.parents:
                continue
            if new_project := self.find_new_project(old_project):
                yield new_project / path.relative_to(old_project)
            if not os.path.lexists(path):
                yield Path.cwd() / path.relative_to(old_project)

    def find_new_project(self, old_project: Path) -> Path | None:
        """Return the folder to which `old_project` has moved, judging by where the run's save root is now.

        For example, if the save root was `/old/workspace` and is now `/new/workspace`, the result is `/new`.
        Return None if the save root has not moved, was not inside the project, or no longer ends in the same
        relative path.
        """
        old_root = old_project / self.old_save_root
        if not old_root.is_relative_to(old_project) or old_root.resolve() == self.save_root.resolve():
            return None
        path_to_root = old_root.relative_to(old_project)
        for folder in (self.save_root, *self.save_root.parents):
            if folder / path_to_root == self.save_root:
                return folder
        return None


def absolute_paths_in(config_text: str) -> list[str]:
    """Return the absolute paths in an experiment's YAML. A class such as `/nets.py:Net` gives its file."""
    texts = [value for _, value in leaves(yaml.safe_load(config_text)) if isinstance(value, str)]
    return [re.sub(r"\.py:[\w.]+$", ".py", text) for text in texts if Path(text).is_absolute()]


def anchor_new_paths(plan: Call, run_configs: Collection[Path]) -> None:
    """Make absolute each string in the plan that names a file from here, unless a run's config.yaml has it.

    A run is built in its own working directory, but what the user adds now starts at the present one. A bare
    word that names a folder stays as it is, since it may as well be a value such as `train`.
    """
    saved_files = {file.resolve() for file in run_configs}
    for call in calls_in(plan):
        for key, value in call.arguments.items():
            for path in written_paths(value, call.nodes.get(key), ()):
                text = path.value
                if not isinstance(text, str) or path.origin.source.path in saved_files:
                    continue
                if not (os.path.isfile(text) or ("/" in text and glob(text))):  # noqa: PTH113, PTH207
                    continue
                path.node.checked_value = absolute = str(Path(text).absolute())
                if isinstance(value, str):
                    call.arguments[key] = absolute
                else:
                    value = call.arguments[key] = type(value)(
                        absolute if item == text else item for item in value
                    )


def has_settings_of(run: Path, config_text: str, but: str | None = None) -> bool:
    """Return whether the run in the folder `run` has the same settings as the YAML in `config_text`.

    Paths that differ only because the project was moved count as equal. Settings that change no result are
    ignored, and so are the setting at the dotted path `but` and the variables that secrets come from.
    """

    def compared_settings(text: str, relocate: Callable[[str], str] = str) -> list[tuple[str, str]]:
        """Return the (dotted key, value) pairs of an experiment's YAML that affect results, except `but`."""
        settings = essential_settings(text, relocate)
        return [(path, SECRET_PLACEHOLDER.sub("", value)) for path, value in settings if path != but]

    saved_text = saved_config(run)
    if not saved_text:
        return False
    settings = compared_settings(config_text)
    return settings in (compared_settings(saved_text), compared_settings(saved_text, Relocation(run)))
