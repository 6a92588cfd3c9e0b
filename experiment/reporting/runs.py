"""What a run folder says, whether or not the run has finished."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from concern.errors import InputError
from concern.files import shown
from experiment.run.differences import flattened
from experiment.run.directions import natural_mode
from experiment.run.folder import is_run, read_info, versions, was_killed
from experiment.run.metrics import ROW_KEYS, read_rows

NUMBER = re.compile(r"[-+]?\d+(\.\d*)?e[-+]?\d+", re.IGNORECASE | re.ASCII)  # which PyYAML takes for text

Values = dict[str, float | None]


def find_runs(path: Path) -> list[Path]:
    """A run folder, an experiment's versions, or all the runs under a save root."""
    if is_run(path):
        return [path]
    if run := next(filter(is_run, path.parents), None):
        raise InputError(f"{shown(path)} is inside a run; name the run itself: {shown(run)}")
    if not path.is_dir():
        raise InputError(f"there is no run folder {path.absolute()}")
    homes = [path, *sorted(one for one in path.iterdir() if one.is_dir())]
    if found := [run for home in homes for run in versions(home).values() if is_run(run)]:
        return found
    raise InputError(f"{shown(path)} holds no run; name one, such as workspace/NAME/version_0")


def values_of(row: dict[str, Any]) -> Values:
    return {key: value for key, value in row.items() if key not in ROW_KEYS}


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts = read_info(folder)
        self.rows = read_rows(folder)
        self.status: str = self.facts.get("status", "unknown")
        if self.status == "running" and was_killed(folder):
            self.status = "killed"
        self.step: int = max(self.rows[-1]["step"] if self.rows else 0, self.facts.get("step") or 0)

    @property
    def name(self) -> str:
        whole = self.folder.resolve()
        return f"{whole.parent.name}/{whole.name}"

    @cached_property
    def config(self) -> str:
        file = self.folder / "config.yaml"
        return file.read_text(encoding="utf-8-sig", errors="replace") if file.exists() else ""

    @cached_property
    def settings(self) -> dict[str, Any]:
        try:
            tree = yaml.safe_load(self.config) or {}
        except yaml.YAMLError as error:
            raise InputError(f"{shown(self.folder / 'config.yaml')} is damaged: {error}") from None
        # `X` and `{class: X}` are one setting.
        return {path.removesuffix(".class"): as_number(value) for path, value in flattened(tree, "")}

    def scores(self, step: int | None = None) -> Values:
        """As `loader/metric`, from the validation at that step, or else the last."""
        rows = [row for row in self.rows if row["split"] != "train" and "checkpoint" not in row]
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
