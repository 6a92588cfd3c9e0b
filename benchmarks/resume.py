"""The cost of resuming late in a run, over that of resuming early."""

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


def one_more_step(step: int) -> float:
    shutil.rmtree("workspace", ignore_errors=True)
    shutil.copytree(f"at_{step}", "workspace")
    return seconds(*TRAIN, f"train.steps={step + 1}", "--resume", "auto")


if __name__ == "__main__":
    with scratch_project():
        for step in (10, 10_000):
            seconds(*TRAIN, f"train.steps={step}")
            Path("workspace").rename(f"at_{step}")
        compare(
            "resuming at step 10,000 over step 10", partial(one_more_step, 10_000), partial(one_more_step, 10)
        )
