"""What the benchmarks share: a scratch project, one core, and ratios of interleaved timings."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
LABRIG = str(Path(sys.executable).with_name("labrig"))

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


def compare_each(timers: Mapping[str, Timer], baseline: Timer, repeats: int = 7) -> None:
    """Each timing is set against the mean of the baseline's just before and just after it."""
    pairs: dict[str, list[tuple[float, float]]] = {label: [] for label in timers}
    before = baseline()
    for _ in range(repeats + 1):
        for label, timer in timers.items():
            own, after = timer(), baseline()
            pairs[label].append((own, (before + after) / 2))
            before = after
    for label, timings in pairs.items():
        report(label, timings[1:])


def report(label: str, pairs: list[tuple[float, float]], target: str = "") -> None:
    """The median ratio, its range, and the two median times."""
    ratios = [first / second for first, second in pairs]
    one, other = (statistics.median(times) for times in zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}; {1000 * one:.4g} ms and {1000 * other:.4g} ms"
    print(
        f"{label}: {statistics.median(ratios):.2f}× ({spread})" + f"  target {target}" * bool(target),
        flush=True,
    )
