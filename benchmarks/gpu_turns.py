"""Timing training loops in turns. Each has a process of its own, so that none disturbs another's state."""

import argparse
import multiprocessing
from collections.abc import Callable, Iterable

import torch

from benchmarks.gpu_loops import HAS_GPU, Turn, TurnTimer, Workload
from benchmarks.harness import in_rounds

ROUNDS = 7
TRIAL_STEPS = (1, 1)  # These are the untimed and the timed steps of a turn with --trial.

Loop = Callable[[Workload, TurnTimer], None]


class LoopProcess:
    """A process that runs one training loop, and pauses after each turn until it is told to take another.

    Args:
        steps: The numbers of untimed and of timed steps in a turn.
    """

    def __init__(self, loop: Loop, workload: Workload, steps: tuple[int, int]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=run_loop, args=(loop, workload, TurnTimer(child_pipe, *steps)))
        self.process.start()
        child_pipe.close()  # With this end closed, reading the pipe raises an error if the process fails.
        self.turns: list[Turn] = []

    def take_turn(self) -> float:
        """Let the loop take one turn, and return the mean seconds of its timed steps."""
        self.pipe.send(True)
        self.turns.append(self.pipe.recv())
        return self.turns[-1].seconds

    def close(self) -> None:
        """Tell the process to exit, and wait until it has."""
        self.pipe.send(False)
        self.process.join()


def run_loop(loop: Loop, workload: Workload, timer: TurnTimer) -> None:
    """Run a loop in a spawned process, whose workers start in the default way, as they would for a user."""
    multiprocessing.set_start_method(None, force=True)
    loop(workload, timer)


def time_in_turns(processes: dict[str, LoopProcess], is_trial: bool) -> dict[str, list[float]]:
    """Return the seconds of each loop's step in each round, and end the loops' processes."""
    timers = {name: process.take_turn for name, process in processes.items()}
    times = in_rounds(timers, 1 if is_trial else ROUNDS)
    for process in processes.values():
        process.close()
    return times


def wait_until_warm(processes: Iterable[LoopProcess]) -> None:
    """Wait for the turn that each process takes without being told to, in which it compiles."""
    for process in processes:
        process.pipe.recv()


def parse_arguments(choices: Iterable[str]) -> argparse.Namespace:
    """Return the command line's `names`, which are all the choices by default, and `trial`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(choices), help=f"any of {', '.join(choices)}")
    parser.add_argument("--trial", action="store_true", help="try the code at a tiny size, on any device")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(choices):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(choices)}")
    if not HAS_GPU and not arguments.trial:
        parser.error("there is no GPU; --trial runs without one")
    print(torch.cuda.get_device_name() if HAS_GPU else "no GPU, so the times mean nothing", flush=True)
    return arguments
