"""Comparing runs side by side: their scores, and only the settings that differ."""

import csv
import io
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from concern.files import display_path
from concern.tables import format_score, table
from experiment.reporting.cells import UNSET, csv_cell, printable, setting_text, short_names
from experiment.reporting.digests import DIGEST_NAMES
from experiment.reporting.evals import EvaluatedRun, eval_notes
from experiment.reporting.runs import Run, Values
from experiment.reporting.selection import find_key, select_runs
from experiment.reporting.versions import Versions
from experiment.run.differences import is_incidental

# These settings only determine a run's folder, which the table already shows as the run's name.
NAMING_SETTINGS = ("name", "tag", "logger.log_dir", "cmd.name", "cmd.tag", "cmd.save_root")
MAX_COLUMNS = 16

# A run's (seed, cross-validation folds) distinguish it from the other repeats of the same experiment.
Repeat = tuple[Any, tuple[Any, ...]]


class Comparison:
    """Several runs, with the settings that differ among them and all of their scores.

    If all runs select their best checkpoint by the same score and mode, they are sorted with the best first.
    Runs whose validation data differs are sorted in separate rankings, the latest run's ranking first.

    Attributes:
        metric: That score, as `loader/metric`, or None if the runs have no common one.
        mode: `max` or `min`, for whether a higher or a lower value of that score is better.
        ranking_score: The column of that score.
        eval_notes: Sentences on evals that are missing or not shown, even of runs that are left out.
        runs: The runs, as read from their folders.
        summaries: For each of `runs`, the dict that `--json` prints.
        setting_paths: The dotted paths of the settings that differ.
        fold_paths: Those of `setting_paths` that choose a cross-validation fold.
        grouping_paths: Those of `setting_paths` that can change a result, apart from the seed and the folds.
            Runs that agree on these settings are repeats of one experiment, and are averaged.
        versions: The code and the data that differ.
        rankings: The runs, in lists of those that were scored on the same validation data.
        fact_names: The facts, such as `user`, that were asked for as columns.
        score_names: The names of all scores that any run has.
    """

    def __init__(
        self,
        folders: Iterable[Path],
        conditions: Sequence[str] = (),
        shown_names: Sequence[str] = (),
        uses_evals: bool = False,
    ) -> None:
        """Read the runs in `folders`, find what differs among them, and sort them by score.

        Only the runs that meet all `conditions`, such as `lr<0.01`, are kept. The facts and settings in
        `shown_names` get a column even if they do not differ. With `uses_evals`, the scores are those of
        each run's newest eval.
        """
        unique_folders = {folder.resolve(): folder for folder in folders}.values()
        self.uses_evals = uses_evals
        run_class = EvaluatedRun if uses_evals else Run
        all_runs = [run_class(folder) for folder in unique_folders]
        self.eval_notes = list(eval_notes(all_runs))
        shown = list(dict.fromkeys(find_key(name, all_runs) for name in shown_names))
        runs = select_runs(all_runs, conditions)
        self.metric, self.mode = common_best_score(runs)
        self.ranking_score = f"{run_class.best_prefix}{self.metric}"
        self.versions = Versions(runs)
        varying_paths = differing_paths(runs)
        self.setting_paths = list(
            dict.fromkeys([*varying_paths, *(key.name for key in shown if key.kind == "setting")])
        )
        self.fact_names = [
            key.name
            for key in shown
            if key.kind == "fact" and key.name not in ("status", "step", *self.versions.columns)
        ]
        self.fold_paths = [path for path in varying_paths if any(path in run.fold_paths for run in runs)]
        self.has_several_seeds = "seed" in varying_paths
        repeat_paths = {"seed", *self.fold_paths}
        for path in varying_paths:
            if all(path in run.seed_paths for run in runs if path in run.settings):
                repeat_paths.add(path)
        self.grouping_paths = [
            path for path in varying_paths if path not in repeat_paths and can_change_result(path, runs)
        ]
        self.rankings = self.rank(runs, run_class.ranked_section)
        self.runs = [run for ranking in self.rankings for run in ranking]
        self.summaries = [
            self.summarize(run, number) for number, ranking in enumerate(self.rankings) for run in ranking
        ]
        self.score_names = all_keys(summary["scores"] for summary in self.summaries)

    def rank(self, runs: list[Run], section: str) -> list[list[Run]]:
        """Divide the runs by the data that `self.metric` was measured on, and sort each part by it."""
        contents = self.versions.contents.get(f"{section}.{str(self.metric).partition('/')[0]}", {})
        rankings: dict[str | None, list[Run]] = {}
        for run in sorted(runs, key=lambda run: self.sort_key(run.scores)):
            rankings.setdefault(contents.get(run), []).append(run)
        return sorted(
            rankings.values(),
            key=lambda ranking: max((str(run.starts[-1].get("started", "")), run.folder) for run in ranking),
            reverse=True,
        )

    def summarize(self, run: Run, ranking: int) -> dict[str, Any]:
        """Return what `--json` prints for a run. `ranking` is the index of its list in `self.rankings`."""
        return {
            "run": display_path(run.folder),
            "status": run.status,
            "step": run.step,
            **{name: fact_text(run.facts[name]) for name in self.fact_names},
            "settings": {path: run.settings[path] for path in self.setting_paths if path in run.settings},
            **self.version_entries(self.versions.labels_of(run), ranking),
            "scores": run.scores,
        }

    def version_entries(self, labels: dict[str, str], ranking: int) -> dict[str, Any]:
        """Return the keys `made_from` and `ranking` for `--json`, each only if it differs among the runs."""
        entries: dict[str, Any] = {"made_from": labels} if self.versions.columns else {}
        return entries | ({"ranking": ranking} if len(self.rankings) > 1 else {})

    @property
    def notes(self) -> list[str]:
        """Sentences that say which code and data differ, and how that affects the order."""
        if len(self.rankings) < 2:
            return [*self.versions.notes, *self.eval_notes]
        return [
            *self.versions.notes,
            "Scores on different validation data do not compare, so each is ranked apart.",
            *self.eval_notes,
        ]

    def sort_key(self, scores: Values) -> tuple[bool, float]:
        """Return a key that sorts runs by their best `self.metric`, best first. Runs without it go last."""
        value = scores.get(self.ranking_score)
        if value is None:
            return True, 0
        return False, -value if self.mode == "max" else value

    def group_repeats(self) -> dict[str, dict[Repeat, Values]]:
        """Group the finished runs that differ only in their seed or cross-validation fold, for averaging.

        Return `{settings and versions as JSON: {(seed, folds): the run's scores}}`. If several runs
        of a group have the same seed and folds, only one counts, since they are not independent samples.
        """
        groups: dict[str, dict[Repeat, Values]] = {}
        for summary in sorted(self.summaries, key=lambda summary: summary["run"]):
            if summary["status"] != "finished" or (self.uses_evals and not summary["scores"]):
                continue
            settings = summary["settings"]
            shared_settings = {path: settings[path] for path in self.grouping_paths if path in settings}
            repeat = settings.get("seed"), tuple(settings.get(path) for path in self.fold_paths)
            versions = self.version_entries(summary.get("made_from", {}), summary.get("ranking", 0))
            groups.setdefault(json.dumps({"settings": shared_settings, **versions}), {})[repeat] = summary[
                "scores"
            ]
        return groups

    def repeat_statistics(self) -> list[dict[str, Any]]:
        """Return each score's mean and standard deviation for each group of runs that differ in seed or fold.

        A group's dict has its `settings`, the `mean` and `std` by score, and the number of `seeds` (and of
        `folds`, if those differ). The best group comes first. The list is empty if no group has several runs.
        """
        groups = self.group_repeats()
        if all(len(repeats) == 1 for repeats in groups.values()):
            return []
        results = []
        for group_json, repeats in groups.items():
            result = json.loads(group_json) | {"seeds": len({seed for seed, _ in repeats})}
            if self.fold_paths:
                result["folds"] = len({folds for _, folds in repeats})
            results.append(result | mean_and_deviation(list(repeats.values())))
        return sorted(results, key=lambda result: (result.get("ranking", 0), self.sort_key(result["mean"])))

    def as_json(self) -> str:
        """Return what `compare --json` prints: the runs, and the statistics over seeds and folds."""
        content = {"runs": self.summaries, "over_seeds": self.repeat_statistics()}
        return json.dumps(content | ({"notes": self.notes} if self.notes else {}), indent=2)

    def as_csv(self) -> str:
        """Return a CSV row for each run. A score that is not finite is `nan`, and a missing one is empty."""
        rows: list[list[Any]] = [
            [
                "run",
                "status",
                "step",
                *self.fact_names,
                *self.setting_paths,
                *self.versions.columns,
                *self.score_names,
            ]
        ]
        for summary in self.summaries:
            scores = {name: math.nan if value is None else value for name, value in summary["scores"].items()}
            row = [summary["run"], summary["status"], summary["step"]]
            row += [summary[name] for name in self.fact_names]
            row += [summary["settings"].get(path) for path in self.setting_paths]
            row += [summary["made_from"].get(heading) for heading in self.versions.columns]
            row += [scores.get(name) for name in self.score_names]
            rows.append(row)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([csv_cell(value) for value in row] for row in rows)
        return text.getvalue().removesuffix("\n")

    def as_text(self) -> str:
        """Return the table of runs for a terminal, followed by any table of means and any notes."""
        tables = [terminal_table(self.run_rows())]
        if rows := self.statistics_rows():
            tables.append(f"{self.statistics_title}:\n{terminal_table(rows)}")
        if self.notes:
            tables.append("\n".join(map(printable, self.notes)))
        return "\n\n".join(tables)

    @property
    def setting_headings(self) -> dict[str, str]:
        """The column heading of each differing setting, by its dotted key path.

        It is a short name such as `lr`, or the whole path if more than MAX_COLUMNS settings differ.
        """
        if len(self.setting_paths) > MAX_COLUMNS:
            return {path: path for path in self.setting_paths}
        return short_names(self.setting_paths)

    @property
    def run_names(self) -> list[str]:
        """Each run's path for display, shortened to `NAME/version_N` if all runs are in one save root."""
        paths = [summary["run"] for summary in self.summaries]
        save_roots = {Path(path).parent.parent for path in paths}
        if len(save_roots) != 1:
            return paths
        return [Path(*Path(path).parts[-2:]).as_posix() for path in paths]

    def run_rows(self) -> list[list[str]]:
        """Return the cells of the table of runs: a row of headings, and then a row for each run."""
        headings = [*self.fact_names, *self.setting_headings.values(), *self.versions.columns]
        rows = [["run", "status", "step", *headings, *self.score_names]]
        for run_name, summary in zip(self.run_names, self.summaries, strict=True):
            scores = summary["scores"]
            row = [run_name, summary["status"], str(summary["step"])]
            row += [fact_cell(name, summary[name]) for name in self.fact_names]
            row += setting_cells(summary["settings"], self.setting_paths)
            row += setting_cells(summary.get("made_from", {}), self.versions.columns)
            row += [format_score(scores[name]) if name in scores else UNSET for name in self.score_names]
            rows.append(row)
        return rows

    @property
    def repeat_kinds(self) -> list[str]:
        """What the scores of repeated runs are averaged over: `seeds`, cross-validation `folds`, or both."""
        if not self.fold_paths:
            return ["seeds"]
        return ["seeds", "folds"] if self.has_several_seeds else ["folds"]

    @property
    def statistics_title(self) -> str:
        """The title of the table of mean scores, with a warning if its rows average over different folds."""
        title = f"Mean ± standard deviation over {' and '.join(self.repeat_kinds)}"
        fold_sets = {frozenset(folds for _, folds in repeats) for repeats in self.group_repeats().values()}
        if len(fold_sets) > 1:
            title += " (the rows have different folds, so they do not compare)"
        return title

    def statistics_rows(self) -> list[list[str]]:
        """Return the cells of the table of mean scores over seeds or folds, with a row of headings first.

        Return no rows if no experiment was repeated with another seed or fold.
        """
        groups = self.repeat_statistics()
        if not groups:
            return []
        headings = [self.setting_headings[path] for path in self.grouping_paths]
        rows = [[*self.repeat_kinds, *headings, *self.versions.columns, *self.score_names]]
        for group in groups:
            row = [str(group[kind]) for kind in self.repeat_kinds]
            row += setting_cells(group["settings"], self.grouping_paths)
            row += setting_cells(group.get("made_from", {}), self.versions.columns)
            row += [mean_cell(group, name) for name in self.score_names]
            rows.append(row)
        return rows


def common_best_score(runs: list[Run]) -> tuple[str | None, str | None]:
    """Return the (metric, mode) by which all runs select their best checkpoint, as ("dev/loss", "min").

    Runs that have no best score are ignored. Return (None, None) if the other runs disagree, or do not record
    whether a higher or a lower value is better.
    """
    monitored_scores = {(run.best["metric"], run.best.get("mode")) for run in runs if run.best}
    if len(monitored_scores) != 1:
        return None, None
    metric, mode = monitored_scores.pop()
    return (metric, mode) if mode else (None, None)


def differing_paths(runs: list[Run]) -> list[str]:
    """Return the dotted paths of the settings that differ among the runs, except for name and folder."""
    return [
        path
        for path in all_keys(run.settings for run in runs)
        if path not in NAMING_SETTINGS
        and any(run.settings.get(path) != runs[0].settings.get(path) for run in runs)
    ]


def can_change_result(path: str, runs: list[Run]) -> bool:
    """Return whether the setting at this dotted path can affect the result of any run that has the setting.

    For example, a DataLoader's `num_workers` cannot, so runs that differ only in it may be averaged.
    """
    return any(not is_incidental(path, run.settings) for run in runs if path in run.settings)


def terminal_table(rows: list[list[str]]) -> str:
    """Return rows of cells as aligned text. A very wide table is transposed."""
    if len(rows[0]) > max(MAX_COLUMNS, len(rows)):
        rows = [list(column) for column in zip(*rows, strict=True)]
    return table([[printable(cell) for cell in row] for row in rows])


def all_keys(mappings: Iterable[dict[str, Any]]) -> list[str]:
    """Return each key of any of the mappings once, in the order in which they first appear."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def mean_and_deviation(scores_of_runs: list[Values]) -> dict[str, Values]:
    """Return the `mean` and the sample standard deviation `std` of each score over several runs.

    Both are None for a score that is missing or not finite in any run. With one run, each `std` is None.
    """
    means: Values = {}
    deviations: Values = {}
    for name in all_keys(scores_of_runs):
        values = [value for scores in scores_of_runs if (value := scores.get(name)) is not None]
        is_complete = len(values) == len(scores_of_runs)
        means[name] = statistics.mean(values) if is_complete else None
        deviations[name] = statistics.stdev(values) if is_complete and len(values) > 1 else None
    return {"mean": means, "std": deviations}


def mean_cell(group: dict[str, Any], score_name: str) -> str:
    """Return the table cell for one score of a group of repeated runs, from `Comparison.repeat_statistics`.

    The cell is `mean ± std`, the mean alone if there is no standard deviation, or `-` if the score is
    missing.
    """
    if score_name not in group["mean"]:
        return UNSET
    mean, deviation = group["mean"][score_name], group["std"][score_name]
    return format_score(mean) if deviation is None else f"{format_score(mean)} ± {format_score(deviation)}"


def fact_text(values: list[Any]) -> str | None:
    """Return a run's values of a fact such as `user` as one text, or None if it has none."""
    texts = [value.astimezone().isoformat() if isinstance(value, datetime) else value for value in values]
    return ",".join(texts) or None


def fact_cell(name: str, text: str | None) -> str:
    """Return a table's cell for a fact: a date to the minute, a short hash, or else the text."""
    if text is None:
        return UNSET
    if name == "date":
        return f"{datetime.fromisoformat(text):%Y-%m-%d %H:%M}"
    return ",".join(commit[:7] for commit in text.split(",")) if name in ("commit", *DIGEST_NAMES) else text


def setting_cells(settings: dict[str, Any], paths: Iterable[str]) -> list[str]:
    """Return the text of the setting at each dotted key path, with `-` for one that is not set."""
    return [setting_text(settings[path]) if path in settings else UNSET for path in paths]
