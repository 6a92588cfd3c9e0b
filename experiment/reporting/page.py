"""report.html: one page with no script and no link to any other file."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from html import escape
from itertools import cycle
from pathlib import Path

from concern.files import write_text
from concern.tables import figure
from experiment.reporting.charts import COLOURS, Curve, chart
from experiment.reporting.gallery import gallery, latest_folders
from experiment.reporting.runs import Run, values_of
from experiment.run.folder import WORST

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MOST_CHARTS = 60
PHASES = {"data": "waiting for data", "exchange": "exchanging gradients", "update": "updating weights"}


def write_report(folder: Path, file: Path | None = None) -> Path:
    if file is None:
        file = folder / "report.html"
    write_text(file, page(Run(folder)))
    return file


def page(run: Run) -> str:
    worst, others = (latest_folders(run.folder / name, run.step) for name in (WORST, "visualize"))
    sections = {
        "Scores": scores(run),
        "Curves": curves(run),
        "Worst validation samples": "".join(gallery(folder, run.folder) for folder in worst)
        or note("None are saved. That takes `validation.visualize` and a measurer with `sample_errors`."),
        "Latest pictures": "".join(gallery(folder, run.folder) for folder in others),
        "Where the time went": times(run),
        "Configuration": origins(run) + f"<p></p><pre>{escape(run.config)}</pre>",
    }
    return document(run.name, outcome(run), sections)


def document(title: str, opening: str, sections: dict[str, str]) -> str:
    """A section with no body is left out."""
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style></head>'
        f"<body><h1>{escape(title)}</h1>{opening}"
        + "".join(f"<section><h2>{name}</h2>{body}</section>\n" for name, body in sections.items() if body)
        + "</body></html>\n"
    )


def note(text: str) -> str:
    return f'<p class="quiet">{escape(text)}</p>'


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """The first cell of each row is text, and the rest are HTML."""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in heading)
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, *cells in rows
    )
    return (
        f'<div class="wide {kind}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    )


def outcome(run: Run) -> str:
    status = run.status
    causes = {"failed": run.facts.get("error"), "running": "this page may be behind", "killed": None}
    cause = causes.get(status, run.facts.get("stopped_by"))
    text = f"at step {run.step:,}"
    if cause:
        text += f": {cause}"
    return f'<p><span class="status {escape(run.status)}">{escape(status)}</span> {escape(text)}</p>'


def scores(run: Run) -> str:
    best, last = run.best, run.scores()
    columns = {f"best, at step {best['step']:,}": run.scores(best["step"])} if best else {}
    columns |= {title: one for title, one in (("last", last), ("final evaluation", run.evaluation)) if one}
    if not columns:
        return note("Nothing has been scored.")
    names = dict.fromkeys(name for values in columns.values() for name in values)
    rows = [[name, *(figure(one[name]) if name in one else "" for one in columns.values())] for name in names]
    html = table(["", *columns], rows)
    if best:
        extreme = "highest" if best["mode"] == "max" else "lowest"
        html += note(f"The best checkpoint has the {extreme} {best['metric']}.")
    return html


def curves(run: Run) -> str:
    found: dict[str, dict[str, Curve]] = defaultdict(lambda: defaultdict(list))
    for row in run.rows:
        if "checkpoint" in row:
            continue
        for name, value in values_of(row).items():
            if value is not None:
                found[name][row["split"]].append((row["step"], value))
    if not found:
        return note("Nothing has been logged.")
    splits = dict.fromkeys(["train", *(split for lines in found.values() for split in lines)])
    colours = dict(zip(splits, cycle(COLOURS), strict=False))
    names = sorted(found, key=lambda name: set(found[name]) == {"train"})  # scores first
    best = run.best["step"] if run.best else None
    charts = "".join(chart(name, found[name], colours, run.step, best) for name in names[:MOST_CHARTS])
    remark = "By step."
    if best is not None:
        remark += " The dashed line is the best checkpoint."
    if len(names) > MOST_CHARTS:
        remark += f" These are the first {MOST_CHARTS} of {len(names)}."
    return f'{note(remark)}<div class="charts">{charts}</div>'


def span(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def times(run: Run) -> str:
    seconds = run.facts.get("seconds", {})
    if not (total := sum(seconds.values())):
        return note("Times are recorded with each checkpoint, and there is none yet.")
    rows = [
        [
            PHASES.get(phase, phase),
            span(one),
            f"{one / total:.0%}",
            f'<meter value="{one / total:.4f}"></meter>',
        ]
        for phase, one in sorted(seconds.items(), key=lambda item: -item[1])
    ]
    return table([], [*rows, ["total", span(total), "", ""]])


def origins(run: Run) -> str:
    facts = run.facts
    lines = {
        "command": shlex.join(facts.get("command", [])),
        "started": facts.get("started"),
        "resumed at steps": ", ".join(str(start["step"]) for start in facts.get("resumed", [])),
        "git commit": facts.get("git_commit"),
        "processes": facts.get("processes"),
        **{
            key: ", ".join(f"{name} {one}" for name, one in facts.get(key, {}).items())
            for key in ("hardware", "versions")
        },
    }
    return table([], [[name, escape(str(value))] for name, value in lines.items() if value], "text")
