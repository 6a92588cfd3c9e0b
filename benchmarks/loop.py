"""Time a training step in each tool, as a ratio to a hand-written loop. All log every 50 of 1,500 steps."""

import io
import logging
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from benchmarks.harness import Timer, in_rounds, on_one_core, report_over, scratch_project
from benchmarks.loops import by_hand, task, with_labrig

STEPS = 1500
PEERS = ("ignite", "accelerate", "mmengine", "lightning")


def installed_peers() -> list[str]:
    """Return the other training tools that are installed, and print which are missing."""
    if missing := [name for name in PEERS if not find_spec(name)]:
        print(f'left out: {", ".join(missing)}; `pip install ".[bench]"` adds them')
    return [name for name in PEERS if name not in missing]


def step_timer(train: Callable[[int], None]) -> Timer:
    """Return a timer that runs `train` with its output hidden, and returns the mean seconds of a step."""

    def timer() -> float:
        task.CLOCK = clock = task.Clock()
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            train(STEPS)
        if clock.passes != STEPS:
            raise SystemExit(f"{train} took {clock.passes} steps")
        return (clock.last - clock.first) / (STEPS - 1)

    return timer


if __name__ == "__main__":
    on_one_core()
    with scratch_project():
        loops = {"by hand": by_hand.train, "labrig": with_labrig.train}
        loops |= {name: import_module(f"benchmarks.loops.with_{name}").train for name in installed_peers()}
        if "lightning" in loops:
            loops["lightning, barebones"] = partial(loops["lightning"], barebones=True)
            logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        times = in_rounds({name: step_timer(train) for name, train in loops.items()})
        report_over("by hand", times, loops)
        if "ignite" in loops:
            report_over("ignite", times, ["labrig"])
