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

Timer = Callable[[], float]


@contextmanager
def scratch_project() -> Iterator[None]:
    """Work in a copy of the tests' small experiment."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(ROOT / "tests" / "fixtures", folder, dirs_exist_ok=True)
        yield


def on_one_core() -> None:
    """For this process, the threads that it has, and those and the processes that it starts."""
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
    if not SHARED.is_dir():
        print(f"skipped: the real data is not in {SHARED}")
        sys.exit()


def seconds(*command: str, status: int = 0) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start


def timed(work: Callable[[], object]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return timer


def compare(label: str, one: Timer, other: Timer, repeats: int = 7, target: str = "") -> None:
    one(), other()  # warm the caches
    report(label, [(one(), other()) for _ in range(repeats)], target)


def in_rounds(timers: Mapping[str, Timer], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Each timer once in every round, after one round that warms up. The order differs between rounds."""
    times: dict[str, list[float]] = {label: [] for label in timers}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for label in order.sample(list(timers), len(timers)):
            times[label].append(timers[label]())
    return {label: values[1:] for label, values in times.items()}


def report_over(baseline: str, times: Mapping[str, list[float]], labels: Iterable[str]) -> None:
    for label in labels:
        if label != baseline:
            report(f"{label}, over {baseline}", list(zip(times[label], times[baseline], strict=True)))


def report(label: str, pairs: list[tuple[float, float]], target: str = "") -> None:
    """The median ratio, its range, and the two median times."""
    ratios = [first / second for first, second in pairs]
    one, other = (statistics.median(times) for times in zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}; {1000 * one:.4g} ms and {1000 * other:.4g} ms"
    print(
        f"{label}: {statistics.median(ratios):.2f}× ({spread})" + f"  target {target}" * bool(target),
        flush=True,
    )
