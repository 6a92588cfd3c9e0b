"""Time the loop, the start-up and `predict` against another checkout of labrig, such as the latest release.

git worktree add /tmp/release COMMIT
python -m benchmarks.against /tmp/release
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import ROOT, in_rounds, on_one_core, report, scratch_project

ROUNDS = 15
DETECTOR = ROOT / "tests/stored/format_1/detector"
LOOP_FILE = ROOT / "benchmarks/loops/experiment.yaml"
TIME_A_STEP = (
    "from benchmarks.loops import task, with_labrig; with_labrig.train(3000); "
    "print((task.CLOCK.last - task.CLOCK.first) / 2999)"
)


def run_python(checkout: Path, *arguments: str | Path, **variables: str) -> str:
    """Run Python with the packages of this checkout, and return what it printed."""
    environment = os.environ | {"PYTHONPATH": str(checkout)} | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def seconds_of_step(checkout: Path) -> float:
    """Return the mean seconds of a training step of a tiny model, with the labrig of this checkout."""
    return float(run_python(checkout, "-c", TIME_A_STEP))


def seconds_to_first_step(checkout: Path) -> float:
    """Return the seconds from starting this checkout's `labrig train` until its first step is done."""
    start = time.monotonic()
    output = run_python(checkout, "-m", "labrig", "train", LOOP_FILE, ONE_STEP_ONLY="1")
    return float(output.rpartition("second step at")[2].split()[0]) - start


def seconds_of_command(words: list[str | Path], checkout: Path) -> float:
    """Return the seconds that this checkout's `labrig` takes for a command with these words."""
    start = time.perf_counter()
    run_python(checkout, "-m", "labrig", *words)
    return time.perf_counter() - start


def main(baseline: Path) -> None:
    """Print this checkout's times over those of the checkout `baseline`, which trains the model for both."""
    run_python(baseline, "-m", "labrig", "train", "points.yaml", "--name", "trained")
    pages = [Path(f"page_{number}.png") for number in range(50)]
    for page in pages:
        page.symlink_to(DETECTOR / "page.png")
    commands: dict[str, list[str | Path]] = {
        "train --help": ["train", "--help"],
        "a whole short run, with validation": ["train", "points.yaml"],
        "predict --data": ["predict", "workspace/trained/version_0", "--data", "dev"],
        "predict a page from ONNX": ["predict", DETECTOR / "model.onnx", pages[0]],
        "predict 50 pages from ONNX": ["predict", DETECTOR / "model.onnx", *pages],
        "predict a page from a checkpoint": ["predict", DETECTOR / "checkpoint", pages[0]],
    }
    timers = {"a step": seconds_of_step, "to the first step": seconds_to_first_step}
    timers |= {label: partial(seconds_of_command, words) for label, words in commands.items()}
    for label, timer in timers.items():
        times = in_rounds({"this": partial(timer, ROOT), "other": partial(timer, baseline)}, ROUNDS)
        report(label, list(zip(times["this"], times["other"], strict=True)))


if __name__ == "__main__":
    other_checkout = Path(sys.argv[1]).absolute()
    on_one_core()
    with scratch_project():
        main(other_checkout)
