"""What the benchmarks share: a scratch project, and ratios of interleaved timings."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LABRIG = str(Path(sys.executable).with_name("labrig"))


@contextmanager
def scratch_project() -> Iterator[None]:
    """Work in a copy of the tests' small experiment."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(ROOT / "tests" / "fixtures", folder, dirs_exist_ok=True)
        yield


def seconds(*command: str, status: int = 0) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start


def compare(label: str, one: Callable[[], float], other: Callable[[], float], repeats: int = 7) -> None:
    one(), other()  # warm the caches
    report(label, [(one(), other()) for _ in range(repeats)])


def report(label: str, pairs: list[tuple[float, float]]) -> None:
    ratios = [first / second for first, second in pairs]
    medians = [statistics.median(times) for times in zip(*pairs, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{label}: {statistics.median(ratios):.2f}× ({spread}; {medians[0]:.3g} s and {medians[1]:.3g} s)")
