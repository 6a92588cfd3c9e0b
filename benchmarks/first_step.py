"""From the start of a process to the end of its first step, over the same for a hand-written loop."""

import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.harness import LABRIG, ROOT, in_rounds, on_one_core, report_over, scratch_project
from benchmarks.loop import STEPS, installed_peers
from benchmarks.loops.with_labrig import FILE


def until_second_step(*command: str) -> float:
    environment = os.environ | {"ONE_STEP_ONLY": "1", "PYTHONPATH": str(ROOT)}
    start = time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return float(done.stdout.rpartition("second step at")[2].split()[0]) - start


def script(module: str) -> partial[float]:
    return partial(
        until_second_step,
        sys.executable,
        "-c",
        f"from benchmarks.loops.{module} import train; train({STEPS})",
    )


if __name__ == "__main__":
    on_one_core()
    with scratch_project():
        starts = {
            "by hand": script("by_hand"),
            "labrig": partial(until_second_step, LABRIG, "train", str(FILE)),
        }
        starts |= {name: script(f"with_{name}") for name in installed_peers()}
        report_over("by hand", in_rounds(starts, 15), starts)
