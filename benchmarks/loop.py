"""The cost of a step in each tool, over that in a hand-written loop. All log every 50 of 3,000 steps."""

import io
import logging
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from benchmarks.harness import Timer, compare, compare_each, on_one_core, scratch_project
from benchmarks.loops import by_hand, task, with_labrig

STEPS = 3000
PEERS = ("ignite", "accelerate", "mmengine", "lightning")


def installed_peers() -> list[str]:
    if missing := [name for name in PEERS if not find_spec(name)]:
        print(f'left out: {", ".join(missing)}; `pip install ".[bench]"` adds them')
    return [name for name in PEERS if name not in missing]


def per_step(train: Callable[[int], None]) -> Timer:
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
        plain = per_step(by_hand.train)
        compare("labrig", per_step(with_labrig.train), plain, 15, "≤ 1.10")
        compare(
            "labrig on a TensorDataset, over a loop that indexes the tensors with no DataLoader",
            per_step(partial(with_labrig.train, dataset="Noise")),
            per_step(partial(by_hand.train, batches=by_hand.Indexed())),
            7,
        )
        peers = {name: import_module(f"benchmarks.loops.with_{name}").train for name in installed_peers()}
        if "lightning" in peers:
            peers["lightning, barebones"] = partial(peers["lightning"], barebones=True)
            logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        compare_each({name: per_step(train) for name, train in peers.items()}, plain, 3)
