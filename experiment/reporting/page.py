"""A run's report.html, which is one page with no script and no link to any other file."""

import re
import shlex
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from html import escape
from itertools import cycle
from pathlib import Path

from concern.files import write_text
from concern.tables import format_score
from experiment.reporting.charts import COLOURS, Curve, line_chart
from experiment.reporting.gallery import latest_galleries
from experiment.reporting.markup import fraction_cells, html_document, html_note, html_table
from experiment.reporting.record_section import record_html
from experiment.reporting.runs import Run
from experiment.run.folder import WORST

MAX_CHARTS = 60
MAX_WARNINGS = 30
LOGGED_WARNING = re.compile(r"[-\d]+ [:\d]+ WARNING (.*)")
PHASE_TITLES = {"data": "waiting for data", "exchange": "exchanging gradients", "update": "updating weights"}
NO_WORST_SAMPLES = "None are saved. That takes `validation.visualize` and a measurer with `sample_errors`."


def write_report(folder: Path, file: Path | None = None) -> Path:
    """Write the report of the run in `folder` to `file`, by default its report.html, and return that path."""
    if file is None:
        file = folder / "report.html"
    write_text(file, report_html(Run(folder)))
    return file


def report_html(run: Run) -> str:
    """Return the whole page of a run's report."""
    sections = {
        "Scores": scores_html(run),
        "Warnings": warnings_html(run),
        "Curves": curves_html(run),
        "Worst validation samples": latest_galleries(run.folder, WORST, run.step)
        or html_note(NO_WORST_SAMPLES),
        "Latest pictures": latest_galleries(run.folder, "visualize", run.step),
        "Where the time went": times_html(run),
        "Made from": record_html(run),
        "Configuration": provenance_html(run) + f"<p></p><pre>{escape(run.config_text)}</pre>",
    }
    return html_document(run.name, status_html(run), sections)


def status_html(run: Run) -> str:
    """Return a paragraph with the run's status and step, and why it failed or stopped."""
    if run.status == "failed":
        remark = run.info.get("error")
    elif run.status == "running":
        remark = "this page may be behind"
    elif run.status == "killed":
        remark = None
    else:
        remark = run.info.get("stopped_by")
    text = f"at step {run.step:,}"
    if remark:
        text += f": {remark}"
    return f'<p><span class="status {escape(run.status)}">{escape(run.status)}</span> {escape(text)}</p>'


def scores_html(run: Run) -> str:
    """Return a table of the run's scores at its best validation, at its last, and in the final evaluation."""
    best = run.best
    columns = {}
    if best:
        columns[f"best, at step {best['step']:,}"] = run.validation_scores(best["step"])
    if last_scores := run.validation_scores():
        columns["last"] = last_scores
    if run.evaluation_scores:
        columns["final evaluation"] = run.evaluation_scores
    if not columns:
        return html_note("Nothing has been scored.")
    rows = []
    for name in dict.fromkeys(name for scores in columns.values() for name in scores):
        rows.append(
            [name, *(format_score(scores[name]) if name in scores else "" for scores in columns.values())]
        )
    html = html_table(["", *columns], rows)
    if best and best.get("mode"):
        extreme = "highest" if best["mode"] == "max" else "lowest"
        html += html_note(f"The best checkpoint has the {extreme} {best['metric']}.")
    return html


def warnings_html(run: Run) -> str:
    """Return the distinct warnings in the run's output.log, or "" if there are none."""
    messages: dict[str, None] = {}
    with suppress(OSError), (run.folder / "output.log").open(encoding="utf-8", errors="replace") as lines:
        messages = dict.fromkeys(match[1] for line in lines if (match := LOGGED_WARNING.match(line)))
    html = "".join(f"<p>{escape(message)}</p>" for message in list(messages)[:MAX_WARNINGS])
    if len(messages) > MAX_WARNINGS:
        html += html_note(f"These are the first {MAX_WARNINGS} of the {len(messages):,} in output.log.")
    return html


def curves_html(run: Run) -> str:
    """Return a chart of each logged value against the step, with a line for each split, such as `train`.

    Validation scores come before the values that are logged only in training.
    """
    curves_by_name: dict[str, dict[str, Curve]] = defaultdict(lambda: defaultdict(list))
    for split, name, step, value in run.curve_points():
        curves_by_name[name][split].append((step, value))
    if not curves_by_name:
        return html_note("Nothing has been logged.")
    splits = dict.fromkeys(["train", *(split for curves in curves_by_name.values() for split in curves)])
    colours = dict(zip(splits, cycle(COLOURS), strict=False))
    names = sorted(curves_by_name, key=lambda name: set(curves_by_name[name]) == {"train"})
    best_step = run.best["step"] if run.best else None
    charts = [
        line_chart(name, curves_by_name[name], colours, run.step, best_step) for name in names[:MAX_CHARTS]
    ]
    remark = "By step."
    if best_step is not None:
        remark += " The dashed line is the best checkpoint."
    if len(names) > MAX_CHARTS:
        remark += f" These are the first {MAX_CHARTS} of {len(names)}."
    return f'{html_note(remark)}<div class="charts">{"".join(charts)}</div>'


def format_seconds(seconds: float) -> str:
    """Return a span of time as `12.34 s` if it is under a minute, and else as `h:mm:ss`."""
    return f"{seconds:.2f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def times_html(run: Run) -> str:
    """Return a table of the time that the run spent in each phase, with the longest first."""
    seconds_by_phase = run.info.get("seconds", {})
    total = sum(seconds_by_phase.values())
    if not total:
        return html_note("Times are recorded with each checkpoint, and there is none yet.")
    rows = []
    for phase, seconds in sorted(seconds_by_phase.items(), key=lambda item: -item[1]):
        rows.append(
            [PHASE_TITLES.get(phase, phase), format_seconds(seconds), *fraction_cells(seconds / total)]
        )
    rows.append(["total", format_seconds(total), "", ""])
    return html_table([], rows)


def provenance_html(run: Run) -> str:
    """Return a table of how the run was started: its command, time, user, commit, hardware and versions."""
    info = run.info
    entries = {
        "command": shlex.join(info.get("command", [])),
        "started": info.get("started"),
        "resumed at steps": ", ".join(str(start["step"]) for start in info.get("resumed", [])),
        "user": ", ".join(run.facts["user"]),
        "host": ", ".join(run.facts["host"]),
        "git commit": info.get("git_commit"),
        "processes": info.get("processes"),
    }
    for key in ("hardware", "versions"):
        entries[key] = ", ".join(f"{name} {value}" for name, value in info.get(key, {}).items())
    return html_table([], [[name, escape(str(value))] for name, value in entries.items() if value], "text")
