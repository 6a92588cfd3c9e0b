"""Time each tool from its launch to the end of its first step, against a hand-written loop."""

import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.harness import LABRIG, ROOT, in_rounds, on_one_core, report_over, scratch_project
from benchmarks.loop import STEPS, installed_peers
from benchmarks.loops.with_labrig import FILE


def seconds_until_second_step(*command: str) -> float:
    """Run a training command, and return the seconds from its launch until its second step begins."""
    environment = os.environ | {"ONE_STEP_ONLY": "1", "PYTHONPATH": str(ROOT)}
    start = time.monotonic()
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return float(process.stdout.rpartition("second step at")[2].split()[0]) - start


def script_timer(module: str) -> partial[float]:
    """Return a timer for the start of a new Python process that trains with a module of `loops/`."""
    return partial(
        seconds_until_second_step,
        sys.executable,
        "-c",
        f"from benchmarks.loops.{module} import train; train({STEPS})",
    )


if __name__ == "__main__":
    on_one_core()
    with scratch_project():
        starts = {
            "by hand": script_timer("by_hand"),
            "labrig": partial(seconds_until_second_step, LABRIG, "train", str(FILE)),
        }
        starts |= {name: script_timer(f"with_{name}") for name in installed_peers()}
        report_over("by hand", in_rounds(starts, 15), starts)
