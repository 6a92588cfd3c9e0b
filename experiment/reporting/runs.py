"""Finding run folders and reading what they say, whether or not their runs have finished."""

import logging
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from concern.config.flattening import flatten_settings
from concern.errors import InputError
from concern.files import display_path
from experiment.migrations.folds import fold_paths_of_old_run
from experiment.run.folder import is_run, saved_config, versions
from experiment.run.info import INFO_FILE, inspect_info
from experiment.run.lock import is_free
from experiment.run.metrics import METRICS_FILE, ROW_KEYS, Row, is_number, is_validation, read_rows

log = logging.getLogger("labrig")

# PyYAML takes some numbers with an exponent, such as 1e-3, for text.
NUMBER_WITH_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?e[-+]?\d+", re.IGNORECASE | re.ASCII)
LARGEST_NUMBER = 1e300

Values = dict[str, float | None]  # None stands for a value that is not finite.


def find_runs(path: Path) -> list[Path]:
    """Return the run folders that a path stands for, or raise an InputError if there are none.

    The path may be a run, the folder of an experiment's versions, a search's folder, or a save root. A save
    root also gives the trials of the searches in it.
    """
    if is_run(path):
        return [path]
    for parent in path.parents:
        if is_run(parent):
            raise InputError(
                f"{display_path(path)} is inside a run; name the run itself: {display_path(parent)}"
            )
    if not path.is_dir():
        raise InputError(f"there is no run folder {path.absolute()}")
    subfolders = [folder for folder in sorted(path.glob("*/")) if not is_run(folder)]
    trial_folders = []
    for folder in subfolders:
        if not runs_in(folder):  # A search's folder holds no run itself, but a folder for each trial.
            trial_folders += sorted(folder.glob("*trial_*/"))
    runs = [run for folder in [path, *subfolders, *trial_folders] for run in runs_in(folder)]
    if not runs:
        raise InputError(f"{display_path(path)} holds no run; name one, such as workspace/NAME/version_0")
    return runs


def runs_in(folder: Path) -> list[Path]:
    """Return the runs directly inside a folder: its versions in order, and then any that were renamed."""
    subfolders = dict.fromkeys([*versions(folder).values(), *sorted(folder.glob("*/"))])
    return [subfolder for subfolder in subfolders if is_run(subfolder)]


def values_of(row: Row) -> Values:
    """Return the logged values in a row of metrics.jsonl, without labrig's keys such as `step`."""
    return {key: value for key, value in row.items() if key not in ROW_KEYS}


def read_numeric_rows(folder: Path) -> list[Row]:
    """Return the rows of a run's metrics.jsonl, sorted by step, with a warning for whatever is left out.

    Values that are no numbers are left out, and so is the whole file if it cannot be read.
    """
    file = display_path(folder / METRICS_FILE)
    try:
        rows = read_rows(folder)
    except OSError as error:
        log.warning(f"{file} cannot be read: {error.strerror}; the run is shown without its rows")
        return []
    has_warned = False
    for row in rows:
        for key, value in values_of(row).items():
            if value is None or is_number(value):
                continue
            del row[key]
            if not has_warned:
                log.warning(
                    f"{file}: `{key}` at step {row['step']} is not a number; such values are left out"
                )
                has_warned = True
    return sorted(rows, key=lambda row: row["step"])


class Run:
    """What a run folder says about its run. Anything damaged in its files is left out, with a warning.

    Attributes:
        info: The content of run.json.
        rows: The rows of metrics.jsonl.
        status: The status in run.json, or `killed` if that says `running` and no process holds the folder.
        step: The latest step that was logged or saved.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info, problem = inspect_info(folder)
        if problem:
            log.warning(f"{display_path(folder / INFO_FILE)} {problem}; the run is shown without that")
        self.rows = read_numeric_rows(folder)
        self.status: str = self.info.get("status", "unknown")
        if self.status == "running" and is_free(folder):
            self.status = "killed"
        self.step: int = max(self.rows[-1]["step"] if self.rows else 0, self.info.get("step", 0))

    @property
    def name(self) -> str:
        """The last two parts of the folder's path, as in `digits/version_0`."""
        folder = self.folder.resolve()
        return f"{folder.parent.name}/{folder.name}"

    @cached_property
    def config_text(self) -> str:
        """The text of config.yaml, which is empty if that file is missing or damaged."""
        text = saved_config(self.folder)
        if not text:
            file = display_path(self.folder / "config.yaml")
            log.warning(f"{file} is missing or damaged; the run is shown without its settings")
        return text

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Each value of config.yaml by its dotted path, in a form that compares well between runs."""
        tree = yaml.safe_load(self.config_text) or {}
        # A component may be written as `X` or as `{class: X}`, which must count as the same setting.
        return {
            path.removesuffix(".class"): normalize_value(value) for path, value in flatten_settings(tree, "")
        }

    @cached_property
    def fold_paths(self) -> list[str]:
        """The paths of the settings that choose the cross-validation fold which this run holds out."""
        paths = self.info.get("fold_settings")
        return paths if isinstance(paths, list) else fold_paths_of_old_run(self.settings)

    def validation_scores(self, step: int | None = None) -> Values:
        """Return the scores of the validation at `step`, by default of the last one, by `loader/metric`."""
        rows = [row for row in self.rows if is_validation(row)]
        if step is None and rows:
            step = rows[-1]["step"]
        return values_by_full_name([row for row in rows if row["step"] == step])

    @property
    def evaluation_scores(self) -> Values:
        """The scores of the final evaluation by `loader/metric`, if it took place at the run's last step."""
        return values_by_full_name(
            [row for row in self.rows if "checkpoint" in row and row["step"] == self.step]
        )

    @property
    def best(self) -> dict[str, Any] | None:
        """The `metric` that the best checkpoint follows, with its `mode`, `value` and `step`, or None.

        `mode` is missing if it was edited out of run.json.
        """
        return self.info.get("best")

    def curve_points(self) -> Iterator[tuple[str, str, int, float]]:
        """Yield (split, name, step, value) for each finite value logged in training or in a validation."""
        for row in self.rows:
            if "checkpoint" in row:  # Such a row is the final evaluation's, which is on no curve.
                continue
            for name, value in values_of(row).items():
                if value is not None:
                    yield row["split"], name, row["step"], value


def values_by_full_name(rows: list[Row]) -> Values:
    """Return the values in these rows of metrics.jsonl, each under its `split/name`."""
    return {f"{row['split']}/{key}": value for row in rows for key, value in values_of(row).items()}


def normalize_value(value: Any) -> Any:
    """Return a value from config.yaml in a form that JSON can hold, and in which 1e-3 equals 0.001.

    Dates, infinity and the like become text.
    """
    if isinstance(value, list):
        return [normalize_value(item) for item in value]
    if isinstance(value, str):
        is_float = NUMBER_WITH_EXPONENT.fullmatch(value) and abs(float(value)) < LARGEST_NUMBER
        return float(value) if is_float else value
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float) and abs(value) < LARGEST_NUMBER:
        return value
    return str(value)
