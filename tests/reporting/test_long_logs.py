"""Reports of runs with long logs."""

import json
import tracemalloc
from itertools import pairwise

from experiment.reporting.charts import MAX_POINTS
from experiment.reporting.page import report_html
from experiment.reporting.runs import Run
from tests.support import train


def peak_of_report(folder, row_count):
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, row_count + 1):
            loss = {777: 50.0, 1234: -3.0}.get(step, 1 + step % 7 / 10)
            print(json.dumps({"step": step, "split": ("train", "dev")[step % 2], "loss": loss}), file=file)
    tracemalloc.start()
    try:
        report_html(Run(folder))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_report_keeps_only_what_it_draws_and_that_includes_the_spikes(project):
    folder = train("train.steps=3").folder
    peak_of_report(folder, 1_000)  # so that no import is counted
    assert peak_of_report(folder, 12_000) < 1.5 * peak_of_report(folder, 4_000)
    run = Run(folder)
    points = [(step, value) for _, _, step, value in run.curve_points()]
    assert len(points) <= 2 * MAX_POINTS and {(777, 50), (1234, -3), (1, 1.1), (4000, 1.3)} <= set(points)
    assert max(abs(after[0] - before[0]) for before, after in pairwise(points[:300])) < 60
    assert (run.step, run.validation_scores(3), run.validation_scores()) == (
        4000,
        {"dev/loss": 1.3},
        {"dev/loss": 1.2},
    )
