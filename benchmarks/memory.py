"""Measure the peak memory of long runs, as a ratio to that of short ones."""

import os
import subprocess

from benchmarks.harness import LABRIG, scratch_project


def peak_megabytes(*words: str) -> float:
    """Run `labrig` with these arguments, and return the peak of its resident memory in megabytes."""
    process = subprocess.Popen([LABRIG, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"labrig {' '.join(words)} failed")
    return usage.ru_maxrss / 1024


def compare_peaks(label: str, words: list[str], key: str, small: int, large: int) -> None:
    """Run a command with the setting `key` at a small and a large value, and print both peaks of memory."""
    low, high = (peak_megabytes(*words, f"{key}={size}") for size in (small, large))
    print(f"{large:,} {label} over {small:,}: {high / low:.3f}× ({high:.0f} MB and {low:.0f} MB)")


if __name__ == "__main__":
    with scratch_project():
        save_often = ["validation.interval=500", "train.model_saver={save_interval: 500, keep_last: 1}"]
        compare_peaks("steps", ["train", "points.yaml", *save_often], "train.steps", 5_000, 50_000)
        peak_megabytes("train", "quickstart", "train.steps=150")
        compare_peaks("pictures", ["eval", "quickstart", "--visualize"], "unseen_data.size", 100, 1_000)
