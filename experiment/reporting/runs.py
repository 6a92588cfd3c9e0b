"""Finding run folders and reading their files, whether or not the runs have finished."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from concern.config.flattening import flatten_settings
from concern.errors import InputError
from concern.files import display_path
from experiment.migrations.folds import fold_paths_of_old_run
from experiment.provenance.differences import Basis
from experiment.reporting.charts import MAX_POINTS, thin_curves
from experiment.reporting.digests import DIGEST_NAMES, digests_of
from experiment.run.folder import is_run, saved_config, versions
from experiment.run.info import INFO_FILE, inspect_info
from experiment.run.lock import is_free
from experiment.run.metrics import (
    METRICS_FILE,
    ROW_KEYS,
    Row,
    is_number,
    is_validation,
    read_lines,
    stream_rows,
)

log = logging.getLogger("labrig")

# PyYAML parses some numbers with an exponent, such as 1e-3, as strings.
NUMBER_WITH_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?e[-+]?\d+", re.IGNORECASE | re.ASCII)
MAX_SETTING_MAGNITUDE = 1e300
FACTS = ("date", "user", "host", "commit", "status", "step", *DIGEST_NAMES)

Values = dict[str, float | None]  # A value that is NaN or infinite is stored as None.


def find_runs(path: Path) -> list[Path]:
    """Return the run folders at or under a path, or raise an InputError if there are none.

    The path may be a run, an experiment's folder of `version_N` runs, a search's folder, or a save root such
    as `workspace`. For a save root, the trials of the searches in it are included.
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


def logged_values(row: Row) -> Values:
    """Return the logged values in a row of metrics.jsonl, without labrig's keys such as `step`."""
    return {key: value for key, value in row.items() if key not in ROW_KEYS}


def read_numeric_rows(folder: Path) -> Iterator[Row]:
    """Yield the rows of a run's metrics.jsonl, with a warning for whatever is left out.

    Values that are not numbers are left out, and so is the whole file if it cannot be read.
    """
    file = display_path(folder / METRICS_FILE)
    has_warned = False
    try:
        for row in stream_rows(folder):
            for key, value in logged_values(row).items():
                if value is None or is_number(value):
                    continue
                del row[key]
                if not has_warned:
                    log.warning(
                        f"{file}: `{key}` at step {row['step']} is not a number; such values are left out"
                    )
                    has_warned = True
            yield row
    except OSError as error:
        log.warning(f"{file} cannot be read: {error.strerror}; the run is shown without its rows")


def read_score_rows(folder: Path, best_step: int | None) -> tuple[list[Row], int]:
    """Return the few rows of metrics.jsonl whose scores a report shows, and the last step that has any row.

    They are the rows of the validation at `best_step`, of the last validation, and of final evaluations,
    sorted by step.
    """
    rows: list[Row] = []
    latest_rows: list[Row] = []
    last_step = 0
    for row in read_numeric_rows(folder):
        step = row["step"]
        last_step = max(last_step, step)
        if "checkpoint" in row or (is_validation(row) and step == best_step):
            rows.append(row)
        elif is_validation(row):
            if not latest_rows or step > latest_rows[0]["step"]:
                latest_rows = [row]
            elif step == latest_rows[0]["step"]:
                latest_rows.append(row)
    return sorted(rows + latest_rows, key=lambda row: row["step"]), last_step


def read_points(folder: Path) -> Iterator[tuple[tuple[str, str], int, float]]:
    """Yield ((split, name), step, value) for each finite value logged in training or in a validation.

    Whatever is damaged is left out silently, since `read_numeric_rows` warns of it.
    """
    with suppress(OSError):
        for _, row in read_lines(folder):
            if row is None or "checkpoint" in row:  # The final evaluation is not plotted.
                continue
            for name, value in row.items():
                if name not in ROW_KEYS and is_number(value):
                    yield (row["split"], name), row["step"], value


class Run:
    """A run as read from its folder, for reports. Anything damaged in its files is left out, with a warning.

    Attributes:
        info: The content of run.json.
        rows: The rows of metrics.jsonl that hold the best, the last and the final scores.
        status: The status in run.json, or `killed` if that is `running` but no process has the folder locked.
        step: The latest step that was logged or saved.
        best_prefix: What precedes the name of the metric in that of the score by which runs are ranked.
        ranked_section: The section whose data that score was measured on.
    """

    best_prefix = "best "
    ranked_section = "validation"

    def __init__(self, folder: Path) -> None:
        """Read a run folder's run.json and metrics.jsonl, and work out the run's status and latest step."""
        self.folder = folder
        self.info, problem = inspect_info(folder)
        if problem:
            log.warning(f"{display_path(folder / INFO_FILE)} {problem}; the run is shown without that")
        self.rows, last_step = read_score_rows(folder, (self.info.get("best") or {}).get("step"))
        self.status: str = self.info.get("status", "unknown")
        if self.status == "running" and is_free(folder):
            self.status = "killed"
        self.step: int = max(last_step, self.info.get("step", 0))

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
        """Each value of config.yaml by dotted path, normalised so that equivalent forms compare equal."""
        return settings_in(self.config_text)

    @property
    def defaults(self) -> dict[str, Any]:
        """The values of the settings that config.yaml leaves out, by dotted path, as run.json has them."""
        return self.info.get("defaults", {})

    @cached_property
    def fold_paths(self) -> list[str]:
        """The dotted keys of the settings that choose the cross-validation fold which this run holds out."""
        paths = self.info.get("fold_settings")
        return paths if isinstance(paths, list) else fold_paths_of_old_run(self.settings)

    @property
    def starts(self) -> list[dict[str, Any]]:
        """What run.json says of the run's first start, and of each resume."""
        return [self.info, *self.info.get("resumed", [])]

    @cached_property
    def facts(self) -> dict[str, list[Any]]:
        """The distinct values of each of FACTS over all starts. The date is the first start's local time."""
        facts: dict[str, list[Any]] = {"date": [], "status": [self.status], "step": [self.step]}
        with suppress(ValueError, OverflowError):
            facts["date"] = [
                datetime.fromisoformat(str(self.info.get("started"))).astimezone().replace(tzinfo=None)
            ]
        for name, key in (("user", "user"), ("host", "host"), ("commit", "git_commit")):
            facts[name] = list(dict.fromkeys(str(start[key]) for start in self.starts if start.get(key)))
        return facts | {name: digests_of(self.basis, name) for name in DIGEST_NAMES}

    @cached_property
    def basis(self) -> Basis:
        """The code and the data that the run's best, last and evaluation scores were made from."""
        steps = [row["step"] for row in self.rows if is_validation(row)][-1:]
        return Basis.of_scores(self.folder, self.info, [*steps, self.best["step"]] if self.best else steps)

    @cached_property
    def seed_paths(self) -> list[str]:
        """The dotted keys of the datasets' settings that were written as `${seed}`."""
        return [path for version in self.basis.data.values() for path in version.seed_settings]

    @cached_property
    def scores(self) -> Values:
        """The best, last and evaluation scores, by the names of their columns in a comparison."""
        scores = {f"best {self.best['metric']}": self.best["value"]} if self.best else {}
        scores |= self.validation_scores()
        return scores | {f"evaluation {name}": value for name, value in self.evaluation_scores.items()}

    def validation_scores(self, step: int | None = None) -> Values:
        """Return the scores by `loader/metric`: of the best validation's `step`, or else the latest."""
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
        """The best checkpoint's score, as a dict of `metric`, `mode`, `value` and `step`, or None.

        `mode` is `max` or `min`. It may be missing from a run.json that was edited by hand.
        """
        return self.info.get("best")

    def curve_points(self, max_points: int = MAX_POINTS) -> Iterator[tuple[str, str, int, float]]:
        """Yield (split, name, step, value) for the points to draw, at most `max_points` for each curve."""
        for (split, name), curve in thin_curves(read_points(self.folder), max_points).items():
            for step, value in curve:
                yield split, name, step, value


def settings_in(config_text: str) -> dict[str, Any]:
    """Return each value of a resolved experiment by its dotted path, normalised."""
    tree = yaml.safe_load(config_text) or {}
    # A component may be written as `X` or as `{class: X}`, which must count as the same setting.
    return {path.removesuffix(".class"): normalize_value(value) for path, value in flatten_settings(tree, "")}


def values_by_full_name(rows: list[Row]) -> Values:
    """Return the values in these rows of metrics.jsonl, keyed by `split/name`, such as `dev/accuracy`."""
    return {f"{row['split']}/{key}": value for row in rows for key, value in logged_values(row).items()}


def normalize_value(value: Any) -> Any:
    """Return a value from config.yaml in a JSON-serialisable form that can be compared between runs.

    The string "1e-3" becomes the number 0.001. Dates, infinity and the like become strings.
    """
    if isinstance(value, list):
        return [normalize_value(item) for item in value]
    if isinstance(value, str):
        is_float = NUMBER_WITH_EXPONENT.fullmatch(value) and abs(float(value)) < MAX_SETTING_MAGNITUDE
        return float(value) if is_float else value
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float) and abs(value) < MAX_SETTING_MAGNITUDE:
        return value
    return str(value)
