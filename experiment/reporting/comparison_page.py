"""The page of several runs: one file with no script, like a run's own report."""

import math
from collections import Counter, defaultdict
from html import escape
from pathlib import Path
from typing import Any

from concern.extras import missing_library
from concern.files import write_text
from concern.tables import figure
from experiment.reporting.charts import COLOURS, LARGEST, Curve
from experiment.reporting.comparison import UNSET, Comparison, as_text, printable
from experiment.reporting.importance import FEWEST_RUNS, importances
from experiment.reporting.many_charts import Style, curves_chart, scatter_chart
from experiment.reporting.page import document, note, table
from experiment.reporting.runs import values_of
from experiment.run.metrics import is_number

MOST_CURVE_CHARTS, MOST_SETTINGS = 13, 24
BEST = "#ea580c"
STATUS_COLOURS = {"finished": "#2563eb", "pruned": "#8b8b8b", "failed": "#dc2626"}
OTHER = "#9333ea"


def write_comparison(comparison: Comparison, file: Path, title: str) -> None:
    write_text(file, ComparisonPage(comparison).html(title))


class ComparisonPage:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.runs = comparison, comparison.runs
        self.names, self.headings = comparison.names, comparison.headings
        # None where a run has none. Runs are in order of these.
        self.scores = [run["scores"].get(f"best {comparison.metric}") for run in self.runs]
        self.are_few = len(self.runs) <= len(COLOURS)
        self.styles = [self.style(index) for index in range(len(self.runs))]

    def html(self, title: str) -> str:
        sections = {
            "Curves": self.curves(),
            "Which settings mattered": self.importance(),
            "The score against each setting": self.scatters(),
            self.comparison.spread_title: text_table(self.comparison.spread_rows()),
            "Runs": text_table(self.comparison.run_rows()),
        }
        return document(title, self.summary(), sections)

    def style(self, index: int) -> Style:
        run, score = self.runs[index], self.scores[index]
        lines = [f"{self.names[index]}: {run['status']} at step {run['step']:,}"]
        if score is not None:
            lines.append(f"best {self.comparison.metric}: {figure(score)}")
        tooltip = "\n".join([*lines, *self.settings_of(index)[:MOST_SETTINGS]])
        if self.are_few:
            return Style(tooltip, COLOURS[index], is_strong=True)
        is_best = index == 0 and score is not None
        return Style(tooltip, BEST if is_best else STATUS_COLOURS.get(run["status"], OTHER), is_best)

    def settings_of(self, index: int) -> list[str]:
        settings = self.runs[index]["settings"]
        return [printable(f"{self.headings[path]}={as_text(value)}") for path, value in settings.items()]

    def summary(self) -> str:
        statuses = Counter(run["status"] for run in self.runs)
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        html = f"<p>Runs: {escape(counts)}.</p>"
        if self.scores[0] is None:
            return html + note(
                "These runs do not all follow one score, or none has any, so they have no order."
            )
        extreme = "highest" if self.comparison.mode == "max" else "lowest"
        best = f"The {extreme} {self.comparison.metric} is {figure(self.scores[0])}, in {self.names[0]}"
        settings = ", ".join(self.settings_of(0)[:MOST_SETTINGS])
        return html + f"<p>{escape(best)}{': ' if settings else '.'}<b>{escape(settings)}</b></p>"

    def legend(self) -> str:
        if self.are_few:
            colours = dict(zip(self.names, COLOURS, strict=False))
        else:
            colours = {"the best": BEST} if self.scores[0] is not None else {}
            colours |= {run["status"]: STATUS_COLOURS.get(run["status"], OTHER) for run in self.runs}
        entries = "".join(
            f'<span style="color:{one}">● {escape(name)}</span>' for name, one in colours.items()
        )
        return f'<p class="legend">{entries}</p>'

    def curves(self) -> str:
        found: dict[str, dict[Style, Curve]] = defaultdict(lambda: defaultdict(list))
        for run, style in zip(self.comparison.sources, self.styles, strict=True):
            for row in run.rows:
                for name, value in values_of(row).items():
                    if value is not None and "checkpoint" not in row:
                        found[f"{row['split']}/{name}"][style].append((row["step"], value))
        if not found:
            return note("Nothing has been logged.")
        names = sorted(found, key=lambda name: (name != self.comparison.metric, name.startswith("train/")))
        lead, *others = (curves_chart(name, found[name]) for name in names[:MOST_CURVE_CHARTS])
        remark = "By step. Point at a curve or a dot for its run and settings."
        if len(names) > MOST_CURVE_CHARTS:
            remark += f" These are the first {MOST_CURVE_CHARTS} of {len(names)}."
        charts = f'<div class="lead">{lead}</div><div class="charts">{"".join(others)}</div>'
        return note(remark) + self.legend() + charts

    def columns(self, indices: list[int]) -> dict[str, list[Any]]:
        """The settings that differ among these runs, each as a number or text for each run."""
        found = {
            path: [level(self.runs[index]["settings"].get(path, UNSET)) for index in indices]
            for path in self.comparison.settings
        }
        return {path: values for path, values in found.items() if len(set(values)) > 1}

    def scatters(self) -> str:
        scored = [index for index, score in enumerate(self.scores) if score is not None]
        if not (columns := self.columns(scored)):
            return ""
        styles, scores = [self.styles[one] for one in scored], [self.scores[one] for one in scored]
        charts = [
            scatter_chart(self.headings[path], styles, values, scores)
            for path, values in list(columns.items())[:MOST_SETTINGS]
        ]
        remark = f"Each run's best {self.comparison.metric}. One that ended early had less time to reach it."
        if len(columns) > MOST_SETTINGS:
            remark += f" These are the first {MOST_SETTINGS} of {len(columns)} settings."
        return f'{note(remark)}<div class="charts">{"".join(charts)}</div>'

    def importance(self) -> str:
        """A run that failed without a score counts as the worst."""
        judged = [
            index
            for index, run in enumerate(self.runs)
            if self.scores[index] is not None or run["status"] == "failed"
        ]
        if self.scores[0] is None or len(columns := self.columns(judged)) < 2:
            return ""
        if len(judged) < FEWEST_RUNS or len({self.scores[index] for index in judged}) < 2:
            return note(f"That takes at least {FEWEST_RUNS} runs, whose scores are not all the same.")
        if complaint := missing_library("optuna"):
            return note(f"{'; '.join(complaint)}, and write this page again.")
        sign = 1 if self.comparison.mode == "max" else -1
        merits = [-math.inf if self.scores[one] is None else sign * self.scores[one] for one in judged]
        shares = importances(dict(columns), [max(merit, -LARGEST) for merit in merits])
        rows = [[path, f"{one:.0%}", f'<meter value="{one:.4f}"></meter>'] for path, one in shares.items()]
        remark = "How far each setting's values in the best quarter of the runs stand out from the rest."
        return note(f"{remark} With a few dozen runs, it is a rough guide.") + table([], rows)


def level(value: Any) -> Any:
    return value if is_number(value) and abs(value) < LARGEST else printable(as_text(value))


def text_table(rows: list[list[str]]) -> str:
    if not rows:
        return ""
    heading, *body = ([printable(cell) for cell in row] for row in rows)
    return table(heading, [[name, *map(escape, cells)] for name, *cells in body], "runs")
