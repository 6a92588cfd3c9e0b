"""What the benchmarks share: a scratch project, one core, and ratios of interleaved timings."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
LABRIG = str(Path(sys.executable).with_name("labrig"))

ROUNDS = 21

Timer = Callable[[], float]  # A timer does its work once, and returns the seconds that it took.


@contextmanager
def scratch_project() -> Iterator[None]:
    """Make a temporary copy of the tests' small experiment the working directory, for the block."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(ROOT / "tests" / "fixtures", folder, dirs_exist_ok=True)
        yield


def on_one_core() -> None:
    """Confine this process to one core and one torch thread, with its threads and later child processes."""
    import torch

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
    if hasattr(os, "sched_setaffinity"):
        core = max(os.sched_getaffinity(0))
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {core})


def need_shared() -> None:
    """Exit with a note, and with success, if the folder of real data is missing."""
    if not SHARED.is_dir():
        print(f"skipped: the real data is not in {SHARED}")
        sys.exit()


def seconds(*command: str, status: int = 0) -> float:
    """Run a command and return the seconds that it took. Exit if its exit status is not `status`."""
    start = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode != status:
        raise SystemExit(f"{' '.join(command)} exited with {process.returncode}:\n{process.stderr}")
    return time.perf_counter() - start


def timed(work: Callable[[], object]) -> Timer:
    """Return a timer that calls `work` and returns the seconds that the call took."""

    def timer() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return timer


def compare(label: str, measured: Timer, baseline: Timer, repeats: int = 7, target: str = "") -> None:
    """Run two timers in turn, and print the ratio of their times. A first run of each warms the caches."""
    measured()
    baseline()
    report(label, [(measured(), baseline()) for _ in range(repeats)], target)


def in_rounds(timers: Mapping[str, Timer], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Run each timer once in every round, and return each one's times by its label.

    The order differs between rounds. An extra first round warms up, and its times are left out.
    """
    times: dict[str, list[float]] = {label: [] for label in timers}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for label in order.sample(list(timers), len(timers)):
            times[label].append(timers[label]())
    return {label: values[1:] for label, values in times.items()}


def report_over(baseline: str, times: Mapping[str, list[float]], labels: Iterable[str]) -> None:
    """Print, for each of the `labels`, its times as a ratio to those of the label `baseline`."""
    for label in labels:
        if label != baseline:
            report(f"{label}, over {baseline}", list(zip(times[label], times[baseline], strict=True)))


def report(label: str, pairs: list[tuple[float, float]], target: str = "") -> None:
    """Print the median ratio of pairs of (measured, baseline) seconds, its range, and both median times."""
    ratios = [measured / baseline for measured, baseline in pairs]
    measured_ms, baseline_ms = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}; {measured_ms:.4g} ms and {baseline_ms:.4g} ms"
    line = f"{label}: {statistics.median(ratios):.2f}× ({spread})"
    if target:
        line += f"  target {target}"
    print(line, flush=True)
