"""Measure the peak memory of `compare` and `report` on long logs, as a ratio to that on short ones."""

import json
import random
from pathlib import Path
from shutil import copytree

from benchmarks.harness import scratch_project
from benchmarks.memory import peak_megabytes

SHORT, LONG = 5_000, 500_000


def write_runs(row_count: int) -> str:
    """Make three copies of the trained run, each with this many rows of metrics, and return their folder."""
    for version in range(3):
        folder = copytree(Path("workspace/points/version_0"), Path(f"rows_{row_count}/version_{version}"))
        with (folder / "metrics.jsonl").open("w") as file:
            for step in range(1, row_count + 1):
                row = {"step": step, "epoch": 0, "split": "train", "loss": random.random(), "lr": 0.1}
                print(json.dumps(row), file=file)
    return f"rows_{row_count}"


if __name__ == "__main__":
    with scratch_project():
        peak_megabytes("train", "points.yaml", "train.steps=20")
        folders = [write_runs(SHORT), write_runs(LONG)]
        for command in ("compare {}", "compare {} --html page.html", "report {}/version_0"):
            low, high = (peak_megabytes(*command.format(folder).split()) for folder in folders)
            peaks = f"{high / low:.3f}× ({high:.0f} MB and {low:.0f} MB)"
            print(f"{command.format('RUNS')}, {LONG:,} rows over {SHORT:,}: {peaks}")
