"""Time a resume late in a run, as a ratio to a resume early in it."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.harness import LABRIG, compare, scratch_project, seconds

TRAIN = (
    LABRIG,
    "train",
    "points.yaml",
    "points.size=200000",
    "validation.interval=1h",
    "train.model_saver=null",
)


def seconds_to_resume(step: int) -> float:
    """Return the seconds that a copy of the run saved at `step` takes to resume and train one more step."""
    shutil.rmtree("workspace", ignore_errors=True)
    shutil.copytree(f"at_{step}", "workspace")
    return seconds(*TRAIN, f"train.steps={step + 1}", "--resume", "auto")


if __name__ == "__main__":
    with scratch_project():
        for step in (10, 10_000):
            seconds(*TRAIN, f"train.steps={step}")
            Path("workspace").rename(f"at_{step}")
        compare(
            "resuming at step 10,000 over step 10",
            partial(seconds_to_resume, 10_000),
            partial(seconds_to_resume, 10),
        )
