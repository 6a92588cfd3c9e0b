"""The page that compares several runs. Like a run's report, it is one file with no script."""

from collections import Counter, defaultdict
from html import escape
from pathlib import Path
from typing import Any

from concern.extras import missing_library
from concern.files import write_text
from concern.tables import format_score
from experiment.reporting.cells import UNSET, printable, setting_text
from experiment.reporting.charts import COLOURS, MAX_PLOTTED_VALUE, Curve
from experiment.reporting.comparison import Comparison
from experiment.reporting.comparison_charts import RunStyle, curves_chart, points_per_curve, scatter_chart
from experiment.reporting.importance import MIN_RUNS, setting_importances
from experiment.reporting.markup import fraction_cells, html_document, html_note, html_table
from experiment.run.metrics import is_number

MAX_CURVE_CHARTS = 13
MAX_SETTINGS = 24
BEST_COLOUR = "#ea580c"
STATUS_COLOURS = {"finished": "#2563eb", "pruned": "#8b8b8b", "failed": "#dc2626"}
OTHER_STATUS_COLOUR = "#9333ea"


def write_comparison(comparison: Comparison, file: Path, title: str) -> None:
    """Write the HTML page of a comparison to a file."""
    write_text(file, ComparisonPage(comparison).html(title))


class ComparisonPage:
    """The HTML page of a comparison.

    Its methods identify a run by its index in the comparison. If the runs can be ranked, the best has index
    0.
    """

    def __init__(self, comparison: Comparison) -> None:
        """Prepare the HTML page of a comparison of runs, and choose each run's style in the charts."""
        self.comparison = comparison
        self.summaries = comparison.summaries
        self.run_names = comparison.run_names
        self.setting_headings = comparison.setting_headings
        # These are the values that the runs are sorted by, with None for a run that has no such score. Only
        # the first ranking counts, since the scores of the others were measured on other data.
        self.ranked_count = len(comparison.rankings[0])
        self.best_scores: list[Any] = [
            run.scores.get(comparison.ranking_score) if index < self.ranked_count else None
            for index, run in enumerate(comparison.runs)
        ]
        self.has_colour_for_each_run = len(self.summaries) <= len(COLOURS)
        self.styles = [self.style_of(index) for index in range(len(self.summaries))]

    def html(self, title: str) -> str:
        """Return the whole page."""
        sections = {
            "Curves": self.curves_html(),
            "Which settings mattered": self.importance_html(),
            "The score against each setting": self.scatter_charts_html(),
            self.comparison.statistics_title: plain_text_table(self.comparison.statistics_rows()),
            "Runs": plain_text_table(self.comparison.run_rows()),
        }
        return html_document(title, self.opening_html(), sections)

    def style_of(self, index: int) -> RunStyle:
        """Return the tooltip and colour with which the run at `index` is drawn in every chart.

        If there are too many runs for a colour each, the best run is highlighted and the rest are coloured by
        their status.
        """
        summary, score = self.summaries[index], self.best_scores[index]
        lines = [f"{self.run_names[index]}: {summary['status']} at step {summary['step']:,}"]
        if score is not None:
            lines.append(f"{self.comparison.ranking_score}: {format_score(score)}")
        tooltip = "\n".join([*lines, *self.setting_labels(index)])
        if self.has_colour_for_each_run:
            return RunStyle(tooltip, COLOURS[index], is_bold=True)
        if index == 0 and score is not None:
            return RunStyle(tooltip, BEST_COLOUR, is_bold=True)
        return RunStyle(tooltip, STATUS_COLOURS.get(summary["status"], OTHER_STATUS_COLOUR), is_bold=False)

    def setting_labels(self, index: int) -> list[str]:
        """Return the settings of the run at `index` as `name=value`, for those that differ among the runs.

        At most MAX_SETTINGS are returned, followed by the versions of any code and data that differ.
        """
        settings = list(self.summaries[index]["settings"].items())[:MAX_SETTINGS]
        labels = [f"{self.setting_headings[path]}={setting_text(value)}" for path, value in settings]
        labels += [f"{name}={digest}" for name, digest in self.summaries[index].get("made_from", {}).items()]
        return list(map(printable, labels))

    def opening_html(self) -> str:
        """Return the page's first lines: the count of runs by status, and the best run with its settings."""
        statuses = Counter(summary["status"] for summary in self.summaries)
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        html = f"<p>Runs: {escape(counts)}.</p>"
        html += "".join(f"<p>{escape(note)}</p>" for note in self.comparison.notes)
        if len(self.comparison.rankings) > 1:
            html += html_note(
                "The best run, and the score against the settings, are for the latest run's validation data."
            )
        if self.best_scores[0] is None:
            return html + html_note(
                "These runs do not all follow one score, or none has any, so they have no order."
            )
        extreme = "highest" if self.comparison.mode == "max" else "lowest"
        best_score = format_score(self.best_scores[0])
        winner = f"The {extreme} {self.comparison.metric} is {best_score}, in {self.run_names[0]}"
        settings = ", ".join(self.setting_labels(0))
        return html + f"<p>{escape(winner)}{': ' if settings else '.'}<b>{escape(settings)}</b></p>"

    def legend_html(self) -> str:
        """Return the charts' legend, which has a colour for each run or, with many runs, for each status."""
        if self.has_colour_for_each_run:
            colours = dict(zip(self.run_names, COLOURS, strict=False))
        else:
            colours = {"the best": BEST_COLOUR} if self.best_scores[0] is not None else {}
            for summary in self.summaries:
                colours[summary["status"]] = STATUS_COLOURS.get(summary["status"], OTHER_STATUS_COLOUR)
        entries = [
            f'<span style="color:{colour}">● {escape(name)}</span>' for name, colour in colours.items()
        ]
        return f'<p class="legend">{"".join(entries)}</p>'

    def curves_html(self) -> str:
        """Return a chart of each logged value, with a curve per run. The ranking score comes first."""
        curves_by_name: dict[str, dict[RunStyle, Curve]] = defaultdict(lambda: defaultdict(list))
        for run, style in zip(self.comparison.runs, self.styles, strict=True):
            for split, name, step, value in run.curve_points(points_per_curve(len(self.styles))):
                curves_by_name[f"{split}/{name}"][style].append((step, value))
        if not curves_by_name:
            return html_note("Nothing has been logged.")
        names = sorted(
            curves_by_name, key=lambda name: (name != self.comparison.metric, name.startswith("train/"))
        )
        charts = [curves_chart(name, curves_by_name[name]) for name in names[:MAX_CURVE_CHARTS]]
        remark = "By step. Point at a curve or a dot for its run and settings."
        if len(names) > MAX_CURVE_CHARTS:
            remark += f" These are the first {MAX_CURVE_CHARTS} of {len(names)}."
        charts_html = f'<div class="lead">{charts[0]}</div><div class="charts">{"".join(charts[1:])}</div>'
        return html_note(remark) + self.legend_html() + charts_html

    def setting_columns(self, indices: list[int]) -> dict[str, list[Any]]:
        """Return `{dotted key: [value in each run]}` for the settings in which the runs at `indices` differ.

        Each value is a number or a string, ready for plotting.
        """
        columns = {}
        for path in self.comparison.setting_paths:
            values = [
                as_number_or_text(self.summaries[index]["settings"].get(path, UNSET)) for index in indices
            ]
            if len(set(values)) > 1:
                columns[path] = values
        for heading in self.comparison.versions.columns:
            labels = [self.summaries[index]["made_from"].get(heading, UNSET) for index in indices]
            if len(set(labels)) > 1:
                columns[heading] = labels
        return columns

    def scatter_charts_html(self) -> str:
        """Return, for each differing setting, a scatter plot of the runs' best scores against its values."""
        indices = [index for index, score in enumerate(self.best_scores) if score is not None]
        columns = self.setting_columns(indices)
        if not columns:
            return ""
        styles = [self.styles[index] for index in indices]
        scores = [self.best_scores[index] for index in indices]
        charts = [
            scatter_chart(self.setting_headings.get(path, path), styles, values, scores)
            for path, values in list(columns.items())[:MAX_SETTINGS]
        ]
        remark = (
            f"Each run's {self.comparison.ranking_score}. One that ended early had less time to reach it."
        )
        if len(columns) > MAX_SETTINGS:
            remark += f" These are the first {MAX_SETTINGS} of {len(columns)} settings."
        return f'{html_note(remark)}<div class="charts">{"".join(charts)}</div>'

    def importance_html(self) -> str:
        """Return a table of how much each setting mattered for the score, or a note on why there is no table.

        Failed runs count as the worst. The result is empty if the runs have no common score to be ranked by,
        or if fewer than two settings differ.
        """
        indices = [
            index
            for index, summary in enumerate(self.summaries[: self.ranked_count])
            if self.best_scores[index] is not None or summary["status"] == "failed"
        ]
        columns = self.setting_columns(indices)
        if self.best_scores[0] is None or len(columns) < 2:
            return ""
        if len(indices) < MIN_RUNS or len({self.best_scores[index] for index in indices}) < 2:
            return html_note(f"That takes at least {MIN_RUNS} runs, whose scores are not all the same.")
        if complaint := missing_library("optuna"):
            return html_note(f"{'; '.join(complaint)}, and write this page again.")
        importances = setting_importances(columns, [self.objective_of(index) for index in indices])
        rows = [[path, *fraction_cells(importance)] for path, importance in importances.items()]
        remark = "How far each setting's values in the best quarter of the runs stand out from the rest."
        return html_note(f"{remark} With a few dozen runs, it is a rough guide.") + html_table([], rows)

    def objective_of(self, index: int) -> float:
        """Return the best score of the run at `index`, negated if lower is better, for Optuna to maximise.

        A run with no score gets the worst possible value.
        """
        score = self.best_scores[index]
        if score is None:
            return -MAX_PLOTTED_VALUE
        return max(score if self.comparison.mode == "max" else -score, -MAX_PLOTTED_VALUE)


def as_number_or_text(value: Any) -> Any:
    """Return a setting's value for plotting: unchanged if it is a number that fits an axis, or as text."""
    if is_number(value) and abs(value) < MAX_PLOTTED_VALUE:
        return value
    return printable(setting_text(value))


def plain_text_table(rows: list[list[str]]) -> str:
    """Return rows of plain text as an HTML table whose headings are the first row, or "" for no rows."""
    if not rows:
        return ""
    headings, *body = [[printable(cell) for cell in row] for row in rows]
    return html_table(headings, [[name, *map(escape, cells)] for name, *cells in body], "runs")
