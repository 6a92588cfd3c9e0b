"""Time a whole training step on a GPU in labrig, in a hand-written eager bf16 loop, and in Lightning."""

import multiprocessing
import statistics
import sys
from collections.abc import Callable

import torch

from benchmarks.gpu_loops import Turn, TurnTimer, Workload, by_hand, with_labrig, with_lightning
from benchmarks.harness import in_rounds, need_shared, report_over, scratch_project

ROUNDS = 7
BACKBONE = "structure.builder.model.backbone={{class: {}, pretrained: false}}"
WORKLOADS = {
    "language": Workload("language", ["precision=bf16", "train.cuda_graph=true"]),
    "plain": Workload(
        "icdar2015_fast", [BACKBONE.format("resnet18"), "train.scheduler.parameter_groups=null"]
    ),
    "deformable": Workload("icdar2015_fast", [BACKBONE.format("deformable_resnet18")]),
}
LOOPS = {"labrig": with_labrig, "by hand": by_hand, "Lightning": with_lightning}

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


def steps_in_turn(workload_name: str, loop_name: str) -> tuple[int, int]:
    """Return the numbers of untimed and of timed steps that a loop takes in each turn.

    labrig's untimed steps use up more batches than 12 workers fetch ahead.
    """
    if workload_name == "language":
        return (10, 200) if loop_name == "labrig" else (4, 12)
    return (40, 50) if loop_name == "labrig" else (4, 6)


def start_loops(workload_name: str) -> dict[str, LoopProcess]:
    """Start a process for each loop on one workload, and return the processes by the names of their loops."""
    return {
        loop_name: LoopProcess(loop, WORKLOADS[workload_name], steps_in_turn(workload_name, loop_name))
        for loop_name, loop in LOOPS.items()
    }


def compare_loops(workload_name: str, processes: dict[str, LoopProcess]) -> None:
    """Time the loops in turn, print each one's time over labrig's, and end their processes."""
    times = in_rounds({loop_name: process.take_turn for loop_name, process in processes.items()}, ROUNDS)
    print(workload_name)
    report_over("labrig", times, LOOPS)
    shares = [turn.idle_share for turn in processes["labrig"].turns[1:]]
    print(f"the GPU waits for labrig's data: {statistics.mean(shares):.1%} (at most {max(shares):.1%})")
    for process in processes.values():
        process.close()


if __name__ == "__main__":
    need_shared()
    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    print(torch.cuda.get_device_name(), flush=True)
    with scratch_project():
        # All processes start at once, so that they compile side by side.
        processes_by_workload = {name: start_loops(name) for name in sys.argv[1:] or WORKLOADS}
        for processes in processes_by_workload.values():
            for process in processes.values():
                process.pipe.recv()  # A process takes its first turn without being told to.
        for name, processes in processes_by_workload.items():
            compare_loops(name, processes)
