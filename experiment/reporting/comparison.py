"""Runs side by side: their scores, and only the settings that differ."""

import csv
import io
import json
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from concern.files import shown
from concern.tables import figure, table
from experiment.reporting.runs import Run, Values
from experiment.run.differences import INCIDENTAL

NOT_SETTINGS = ("name", "tag", "logger.log_dir", "cmd.name", "cmd.tag", "cmd.save_root")
UNSET = "-"
MOST_COLUMNS = 16
FORMULA_STARTS = ("=", "+", "-", "@")


class Comparison:
    """The best run comes first, if all follow the same score."""

    def __init__(self, folders: Iterable[Path]) -> None:
        runs = [Run(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
        followed = {(run.best["metric"], run.best["mode"]) for run in runs if run.best}
        self.metric: str | None
        self.mode: str | None
        self.metric, self.mode = followed.pop() if len(followed) == 1 else (None, None)
        self.settings = [
            path
            for path in keys_of(run.settings for run in runs)
            if path not in NOT_SETTINGS
            and any(run.settings.get(path) != runs[0].settings.get(path) for run in runs)
        ]
        self.folds = [path for path in self.settings if any(is_fold(path, run) for run in runs)]
        self.sources = sorted(runs, key=lambda run: self.rank(self.describe(run)["scores"]))
        self.runs = [self.describe(run) for run in self.sources]
        self.scores = keys_of(run["scores"] for run in self.runs)

    def describe(self, run: Run) -> dict[str, Any]:
        best = {f"best {run.best['metric']}": run.best["value"]} if run.best else {}
        return {
            "run": shown(run.folder),
            "status": run.status,
            "step": run.step,
            "settings": {path: run.settings[path] for path in self.settings if path in run.settings},
            "scores": best
            | run.scores()
            | {f"evaluation {name}": one for name, one in run.evaluation.items()},
        }

    def rank(self, scores: Values) -> tuple[bool, float]:
        value = scores.get(f"best {self.metric}")
        if value is None:
            return True, 0  # after every run that has a score
        return False, -value if self.mode == "max" else value

    def samples(self) -> dict[str, dict[Any, dict[str, Any]]]:
        """The scores of finished runs, by their other settings, and then by their seed and fold."""
        groups: dict[str, dict[Any, dict[str, Any]]] = {}
        for run in sorted(self.runs, key=lambda run: run["run"]):
            if run["status"] == "finished":
                rest = {path: one for path, one in run["settings"].items() if self.sets_apart(path)}
                # A repeat of one seed and fold is no further sample.
                sample = run["settings"].get("seed"), tuple(map(run["settings"].get, self.folds))
                groups.setdefault(json.dumps(rest), {})[sample] = run["scores"]
        return groups

    def over_seeds(self) -> list[dict[str, Any]]:
        """The mean and standard deviation of finished runs that differ in seed or fold alone."""
        groups = self.samples()
        if all(len(samples) == 1 for samples in groups.values()):
            return []
        summaries = []
        for shared, samples in groups.items():
            seeds, folds = (len(set(column)) for column in zip(*samples, strict=True))
            counts = {"seeds": seeds, "folds": folds} if self.folds else {"seeds": seeds}
            summaries.append({"settings": json.loads(shared)} | counts | spread(list(samples.values())))
        return sorted(summaries, key=lambda one: self.rank(one["mean"]))

    def sets_apart(self, path: str) -> bool:
        """Whether runs that differ here are more than other seeds or folds of one experiment."""
        return path not in ("seed", *self.folds) and not INCIDENTAL.fullmatch(path)

    def as_json(self) -> str:
        return json.dumps({"runs": self.runs, "over_seeds": self.over_seeds()}, indent=2)

    def as_csv(self) -> str:
        rows: list[list[Any]] = [["run", "status", "step", *self.settings, *self.scores]]
        for run in self.runs:
            scores = {key: math.nan if one is None else one for key, one in run["scores"].items()}
            values = [*map(run["settings"].get, self.settings), *map(scores.get, self.scores)]
            rows.append([run["run"], run["status"], run["step"], *values])
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([map(inert, row) for row in rows])
        return text.getvalue().removesuffix("\n")

    def as_text(self) -> str:
        parts = [laid_out(self.run_rows())]
        if rows := self.spread_rows():
            parts.append(f"{self.spread_title}:\n{laid_out(rows)}")
        return "\n\n".join(parts)

    @property
    def headings(self) -> dict[str, str]:
        many = len(self.settings) > MOST_COLUMNS
        return {path: path for path in self.settings} if many else short_names(self.settings)

    @property
    def names(self) -> list[str]:
        return without_shared_folder([run["run"] for run in self.runs])

    def run_rows(self) -> list[list[str]]:
        rows = [["run", "status", "step", *self.headings.values(), *self.scores]]
        for name, run in zip(self.names, self.runs, strict=True):
            scores = [figure(run["scores"][key]) if key in run["scores"] else UNSET for key in self.scores]
            rows.append(
                [name, run["status"], str(run["step"]), *cells(run["settings"], self.settings), *scores]
            )
        return rows

    @property
    def repeats(self) -> list[str]:
        if not self.folds:
            return ["seeds"]
        return ["seeds", "folds"] if "seed" in self.settings else ["folds"]

    @property
    def spread_title(self) -> str:
        title = f"Mean ± standard deviation over {' and '.join(self.repeats)}"
        folds = {frozenset(fold for _, fold in samples) for samples in self.samples().values()}
        return title if len(folds) < 2 else f"{title} (the rows have different folds, so they do not compare)"

    def spread_rows(self) -> list[list[str]]:
        """None, if no run has another seed or fold."""
        paths = list(filter(self.sets_apart, self.settings))
        rows = [
            [
                *(str(group[kind]) for kind in self.repeats),
                *cells(group["settings"], paths),
                *(plus_minus(group, key) for key in self.scores),
            ]
            for group in self.over_seeds()
        ]
        return rows and [[*self.repeats, *map(self.headings.__getitem__, paths), *self.scores], *rows]


def is_fold(path: str, run: Run) -> bool:
    return path.endswith(".fold") and f"{path}s" in run.settings


def laid_out(rows: list[list[str]]) -> str:
    """Unlike runs differ in many settings, and then each gets a column rather than a row."""
    if len(rows[0]) > max(MOST_COLUMNS, len(rows)):
        rows = [list(column) for column in zip(*rows, strict=True)]
    return table([list(map(printable, row)) for row in rows])


def keys_of(mappings: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def spread(scores: list[Values]) -> dict[str, Any]:
    """A score that is not finite for one seed has no mean."""
    samples: dict[str, Any] = {key: [one.get(key) for one in scores] for key in keys_of(scores)}
    return {
        "mean": {key: None if None in ones else statistics.mean(ones) for key, ones in samples.items()},
        "std": {
            key: None if None in ones or len(ones) < 2 else statistics.stdev(ones)
            for key, ones in samples.items()
        },
    }


def plus_minus(group: dict[str, Any], key: str) -> str:
    if key not in group["mean"]:
        return UNSET
    mean, std = group["mean"][key], group["std"][key]
    return figure(mean) if std is None else f"{figure(mean)} ± {figure(std)}"


def cells(settings: dict[str, Any], paths: Sequence[str]) -> list[str]:
    return [as_text(settings[path]) if path in settings else UNSET for path in paths]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """The shortest ending of each key path that says which it is."""
    endings = {path: [path.split(".", cut)[-1] for cut in range(path.count("."), -1, -1)] for path in paths}
    uses = Counter(ending for ones in endings.values() for ending in ones)
    return {
        path: next((one for one in ones if uses[one] == 1 and one != "class" and not one[:1].isdigit()), path)
        for path, ones in endings.items()
    }


def without_shared_folder(names: list[str]) -> list[str]:
    roots = {Path(name).parent.parent for name in names}
    return [Path(*Path(name).parts[-2:]).as_posix() for name in names] if len(roots) == 1 else names


def printable(text: str) -> str:
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads."""
    if value is None or type(value) in (int, float):
        return value
    text = printable(as_text(value))
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
