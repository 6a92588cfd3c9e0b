"""What a run folder says, whether or not the run has finished."""

import logging
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from concern.config.flattening import flattened
from concern.errors import InputError
from concern.files import shown
from experiment.run.directions import natural_mode
from experiment.run.folder import is_run, saved_config, versions
from experiment.run.info import INFO_FILE, inspect_info
from experiment.run.lock import is_free
from experiment.run.metrics import METRICS_FILE, ROW_KEYS, Row, is_number, is_validation, read_rows

log = logging.getLogger("labrig")

NUMBER = re.compile(r"[-+]?\d+(\.\d*)?e[-+]?\d+", re.IGNORECASE | re.ASCII)  # which PyYAML takes for text

Values = dict[str, float | None]


def find_runs(path: Path) -> list[Path]:
    """A run folder, an experiment's versions, or all the runs under a save root, its searches' trials too."""
    if is_run(path):
        return [path]
    if run := next(filter(is_run, path.parents), None):
        raise InputError(f"{shown(path)} is inside a run; name the run itself: {shown(run)}")
    if not path.is_dir():
        raise InputError(f"there is no run folder {path.absolute()}")
    homes = [home for home in sorted(path.glob("*/")) if not is_run(home)]
    trials = [trial for home in homes if not runs_in(home) for trial in sorted(home.glob("*trial_*/"))]
    if found := [run for home in [path, *homes, *trials] for run in runs_in(home)]:
        return found
    raise InputError(f"{shown(path)} holds no run; name one, such as workspace/NAME/version_0")


def runs_in(home: Path) -> list[Path]:
    """The versions in order, and then any that were renamed."""
    return list(filter(is_run, dict.fromkeys([*versions(home).values(), *sorted(home.glob("*/"))])))


def values_of(row: Row) -> Values:
    return {key: value for key, value in row.items() if key not in ROW_KEYS}


def scored_rows(folder: Path) -> list[Row]:
    """In the order of their steps, and without any value that is no number."""
    file = shown(folder / METRICS_FILE)
    try:
        rows = read_rows(folder)
    except OSError as error:
        log.warning(f"{file} cannot be read: {error.strerror}; the run is shown without its rows")
        return []
    wrong = [
        (row, key)
        for row in rows
        for key, one in values_of(row).items()
        if not (one is None or is_number(one))
    ]
    for row, key in wrong:
        del row[key]
    if wrong:
        row, key = wrong[0]
        log.warning(f"{file}: `{key}` at step {row['step']} is not a number; such values are left out")
    return sorted(rows, key=lambda row: row["step"])


class Run:
    """What is damaged in its files is left out, with a warning."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts, problem = inspect_info(folder)
        if problem:
            log.warning(f"{shown(folder / INFO_FILE)} {problem}; the run is shown without that")
        self.rows = scored_rows(folder)
        self.status: str = self.facts.get("status", "unknown")
        if self.status == "running" and is_free(folder):
            self.status = "killed"
        self.step: int = max(self.rows[-1]["step"] if self.rows else 0, self.facts.get("step", 0))

    @property
    def name(self) -> str:
        whole = self.folder.resolve()
        return f"{whole.parent.name}/{whole.name}"

    @cached_property
    def config(self) -> str:
        if not (text := saved_config(self.folder)):
            file = shown(self.folder / "config.yaml")
            log.warning(f"{file} is missing or damaged; the run is shown without its settings")
        return text

    @cached_property
    def settings(self) -> dict[str, Any]:
        tree = yaml.safe_load(self.config) or {}
        # `X` and `{class: X}` are one setting.
        return {path.removesuffix(".class"): as_number(value) for path, value in flattened(tree, "")}

    def scores(self, step: int | None = None) -> Values:
        """As `loader/metric`, from the validation at that step, or else the last."""
        rows = list(filter(is_validation, self.rows))
        step = rows[-1]["step"] if rows and step is None else step
        return by_full_name([row for row in rows if row["step"] == step])

    @property
    def evaluation(self) -> Values:
        rows = [row for row in self.rows if "checkpoint" in row]
        return by_full_name([row for row in rows if row["step"] == self.step])

    @property
    def best(self) -> dict[str, Any] | None:
        """The `metric` that the best checkpoint follows, with its `mode`, `value` and `step`."""
        best = self.facts.get("best")
        return {"mode": natural_mode(best["metric"].rpartition("/")[2]) or "max"} | best if best else None


def by_full_name(rows: list[dict[str, Any]]) -> Values:
    return {f"{row['split']}/{key}": value for row in rows for key, value in values_of(row).items()}


def as_number(value: Any) -> Any:
    """So that 1e-3 and 0.001 are one setting. Dates and the like go back to being text."""
    if isinstance(value, list):
        return [as_number(item) for item in value]
    if isinstance(value, str) and NUMBER.fullmatch(value):
        with suppress(ValueError):
            value = float(value) if abs(float(value)) < 1e300 else value
    is_plain = (
        value is None
        or isinstance(value, bool | int | str)
        or (isinstance(value, float) and abs(value) < 1e300)
    )
    return value if is_plain else str(value)
