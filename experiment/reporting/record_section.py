"""The section of a run's report that shows what the run was made from."""

from collections.abc import Mapping
from html import escape
from typing import Any

from data.fingerprints.overlap import Overlap
from experiment.provenance.differences import Basis
from experiment.provenance.record import MadeFrom
from experiment.reporting.markup import html_table
from experiment.reporting.runs import Run

DIGEST_LENGTH = 12


def record_html(run: Run) -> str:
    """Return an HTML table of a run's code, libraries, hub revisions, data and initial weights.

    The table shows the run's latest launch, and lists what changed at each resume. The result is "" if the
    run recorded none of this.
    """
    records = [MadeFrom.read(start) for start in run.starts]
    record = records[-1]
    files = record.code.files if record.code else {}
    lines_by_heading = {
        "code": [f"{name} {digest[:DIGEST_LENGTH]}" for name, digest in files.items()],
        "libraries": [f"{name} {version}" for name, version in (record.libraries or {}).items()],
        "hub": [f"{name} {revision}" for name, revision in (record.hub or {}).items()],
    }
    for name, entry in (record.data or {}).items():
        lines_by_heading[f"data {name}"] = describe_data(entry)
    lines_by_heading["parent"] = describe_parent(
        next((start.parent for start in records if start.parent), None)
    )
    for start, earlier, later in zip(run.starts[1:], records, records[1:], strict=False):
        changes = [*Basis.of_start(later).changes_since(Basis.of_start(earlier))]
        lines_by_heading.setdefault(f"changed at step {start['step']:,}", []).extend(changes)
    rows = [
        [heading, "<br>".join(map(escape, lines))] for heading, lines in lines_by_heading.items() if lines
    ]
    return html_table([], rows, "text") if rows else ""


def describe_parent(parent: Any) -> list[str]:
    """Return a line for the checkpoint that gave a run its initial weights, and one for each ancestor of it.

    `parent` is run.json's `made_from.parent`, which nests the checkpoint's own parent in the same form.
    """
    if not isinstance(parent, dict):
        return []
    step = "" if parent.get("step") is None else f" at step {parent['step']}"
    line = f"{parent.get('path')}{step}, digest {str(parent.get('sha256'))[:DIGEST_LENGTH]}"
    return [line, *describe_parent(parent.get("parent"))]


def describe_data(entry: Mapping[str, Any]) -> list[str]:
    """Return report lines on one loader's data: its size, its hash, and its overlap with the training data.

    `entry` is the loader's entry in run.json's `made_from.data`.
    """
    facts = [f"{unit} {entry[unit]:,}" for unit in ("samples", "files") if isinstance(entry.get(unit), int)]
    facts.append(
        f"digest {str(entry['digest'])[:DIGEST_LENGTH]}" if entry.get("digest") else "no fingerprint"
    )
    if entry.get("partial"):
        facts.append("only a part was read")
    lines = [", ".join(facts)]
    overlap, samples = entry.get("in_training"), entry.get("samples")
    if isinstance(overlap, dict):
        count = overlap.get("count")
        is_counted = isinstance(count, int) and isinstance(samples, int)
        lines.append(str(Overlap(count if is_counted else None, samples, bool(overlap.get("exact")))))
    return lines
