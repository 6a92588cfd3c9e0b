"""Measure a search against a grid and under kills, two jobs against one, and the rate from `find lr`.

python -m benchmarks.search [grid | kills | jobs | lr ...] [--folder DIR] [--seeds N ...]

With --folder the runs are kept there, and a repeat goes on with them. `lr` needs the digits in ../shared.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, report

LABRIG = [sys.executable, "-m", "labrig"]
RATE, MODEL = "train.scheduler.optimizer_args.lr", "structure.builder.model"
GRID = [f"{RATE}=3e-4,3e-3,3e-2", f"{MODEL}.width=16,32,64", f"{MODEL}.layers=2,4,6", "threads=1"]
RANGES = [f"{RATE}=log(3e-4,3e-2)", f"{MODEL}.width=int(16,64)", f"{MODEL}.layers=int(2,6)", "threads=1"]
KILLS, ROUNDS = 10, 3


def run_labrig(*words: object, **environment: str) -> str:
    """Run `labrig` with these arguments and extra environment variables, and return its standard output."""
    process = subprocess.run(
        [*LABRIG, *map(str, words)], capture_output=True, text=True, env=os.environ | environment
    )
    if (
        process.returncode and not process.stdout
    ):  # A point of a grid may diverge, which is no reason to stop.
        sys.exit(process.stderr)
    return process.stdout


def runs_of(*words: object) -> list[dict[str, Any]]:
    """Run a command that ends with a comparison, such as `sweep`, and return the runs in its JSON."""
    return json.loads(run_labrig(*words, "--json"))["runs"]


def best_score(run: dict[str, Any]) -> float:
    """Return the best validation score of a run in a comparison's JSON, or 0 if it has none."""
    return next((value for name, value in run["scores"].items() if name.startswith("best ")), 0)


def sorted_by_number(trials: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a search's runs in the order of their trial numbers, with which their folders' names end."""
    return sorted(trials, key=lambda run: int(Path(run["run"]).parent.name.rpartition("_")[2]))


def against_grid(folder: Path, seed: int) -> str:
    """Sweep a grid, search the same ranges, and return a line that compares their best scores.

    The search goes on until it has taken half as many steps as the grid.
    """
    place = ["--seed", seed, "--save-root", folder / f"seed_{seed}"]
    grid = runs_of("sweep", "flow", *GRID, *place)
    target, budget = max(map(best_score, grid)), sum(run["step"] for run in grid) / 2
    trials: list[dict[str, Any]] = []
    while (left := budget - sum(run["step"] for run in trials)) > 0:
        more = max(int(left // max(run["step"] for run in grid)), 3)
        trials = sorted_by_number(runs_of("search", "flow", *RANGES, *place, "--trials", len(trials) + more))
    spent = list(zip(accumulate(run["step"] for run in trials), map(best_score, trials), strict=True))
    within = [value for steps, value in spent if steps <= budget]
    reached = next(
        (f"after {steps / budget / 2:.0%}" for steps, value in spent if value >= target), "not in half"
    )
    return (
        f"seed {seed}: the grid's best is {target:.4f}, and the search has that {reached} of its steps. "
        f"At half it has {max(within):.4f}, from {len(within)} trials"
    )


def compare_with_grids(folder: Path, seeds: list[int]) -> None:
    """Print how a search does against a grid, for each seed. The seeds run at the same time."""
    with ThreadPoolExecutor() as threads:
        print(*threads.map(lambda seed: against_grid(folder, seed), seeds), sep="\n")


def compare_with_kills(folder: Path, seeds: list[int]) -> None:
    """Print whether a search that is killed again and again has the trials of one that is not.

    The kills go in turn to the search's process alone, and to its trial's process too.
    """
    words = ["search", "flow", *RANGES, "train.steps=600", "--trials", "16", "--seed", str(seeds[0])]
    started = time.monotonic()
    straight = runs_of(*words, "--save-root", folder / "straight")
    mean_life, rng = (time.monotonic() - started) / (KILLS + 4), random.Random(0)
    for number in range(KILLS):
        command = [*LABRIG, *words, "--save-root", str(folder / "killed")]
        search = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
        time.sleep(rng.uniform(0.5, 1.5) * mean_life)
        if search.poll() is not None:
            sys.exit(f"the search ended after only {number} kills")
        (os.killpg if number % 2 else os.kill)(search.pid, signal.SIGKILL)
        search.wait()
    killed = runs_of(*words, "--save-root", folder / "killed")

    def outcomes(runs: list[dict[str, Any]]) -> list[Any]:
        """Return each trial's row of the comparison, without its path, and its metrics.jsonl."""
        return [
            (run | {"run": None}, Path(run["run"], "metrics.jsonl").read_bytes())
            for run in sorted_by_number(runs)
        ]

    resumes = sum(
        len(json.loads(Path(run["run"], "run.json").read_text()).get("resumed", [])) for run in killed
    )
    pruned = sum(run["status"] == "pruned" for run in killed)
    verdict = "the same" if outcomes(killed) == outcomes(straight) else "OTHER"
    print(
        f"{KILLS} kills, {resumes} resumes from a checkpoint: {verdict} trials and metrics; {pruned} pruned"
    )


def compare_jobs(folder: Path, seeds: list[int]) -> None:
    """Print how much faster a sweep is in two jobs than in one job with one thread."""

    def seconds(jobs: int, **environment: str) -> float:
        """Return the seconds that a sweep of four points takes in this many jobs."""
        started = time.monotonic()
        words = ["sweep", "flow", "seed=0,1,2,3", "train.steps=1500", "--save-root", folder / "jobs"]
        run_labrig(*words, "--jobs", jobs, **environment)
        elapsed = time.monotonic() - started
        shutil.rmtree(folder / "jobs")
        return elapsed

    pairs = [(seconds(1, OMP_NUM_THREADS="1"), seconds(2)) for _ in range(ROUNDS)]
    report("a sweep in one single-threaded job, over the same in two jobs", pairs, "≥ 1.6")


def compare_rates(folder: Path, seeds: list[int]) -> None:
    """Print the accuracy of `digits` with the rate from `find lr` and with its recipe's, for each seed."""
    for seed in seeds:
        words = ["digits", "--load-root", ROOT.parent / "shared/data", "--seed", seed, "--save-root", folder]
        suggestion = run_labrig("find", "lr", *words).split()
        accuracies = []
        for tag, overrides in {"found": suggestion, "recipe": []}.items():
            run_labrig("train", *words, *overrides, "--tag", f"{tag}_{seed}", "--resume", "auto")
            (run,) = runs_of("compare", folder / f"digits_{tag}_{seed}")
            accuracies.append(run["scores"]["held_out/accuracy"])
        print(
            f"seed {seed}: {suggestion[0]} has {accuracies[0]:.4f}, and the recipe {accuracies[1]:.4f}",
            flush=True,
        )


PARTS = {"grid": compare_with_grids, "kills": compare_with_kills, "jobs": compare_jobs, "lr": compare_rates}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts:
            PARTS[part](arguments.folder or Path(temporary), arguments.seeds)
