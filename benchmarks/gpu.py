"""On a GPU: a whole training step in labrig, in a hand-written eager bf16 loop, and in Lightning."""

import multiprocessing
import statistics
import sys
from collections.abc import Callable

import torch

from benchmarks.gpu_loops import Task, Turn, Turns, by_hand, with_labrig, with_lightning
from benchmarks.harness import in_rounds, need_shared, report_over, scratch_project

ROUNDS = 7
BACKBONE = "structure.builder.model.backbone={{class: {}, pretrained: false}}"
TASKS = {
    "language": Task("language", ["precision=bf16", "train.cuda_graph=true"]),
    "plain": Task("icdar2015_fast", [BACKBONE.format("resnet18"), "train.scheduler.parameter_groups=null"]),
    "deformable": Task("icdar2015_fast", [BACKBONE.format("deformable_resnet18")]),
}
# Untimed and timed steps in a turn. labrig's untimed ones outlast what 12 workers fetch ahead.
STEPS = {"language": {"labrig": (10, 200), "": (4, 12)}, "": {"labrig": (40, 50), "": (4, 6)}}
LOOPS = {"labrig": with_labrig, "by hand": by_hand, "Lightning": with_lightning}


class Runner:
    def __init__(self, loop: Callable[[Task, Turns], None], task: Task, steps: tuple[int, int]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=run, args=(loop, task, Turns(other_end, *steps)))
        self.process.start()
        self.turns: list[Turn] = []

    def take_turn(self) -> float:
        self.pipe.send(True)
        self.turns.append(self.pipe.recv())
        return self.turns[-1].seconds

    def close(self) -> None:
        self.pipe.send(False)
        self.process.join()


def run(loop: Callable[[Task, Turns], None], task: Task, turns: Turns) -> None:
    multiprocessing.set_start_method(None, force=True)  # workers start as they would for a user
    loop(task, turns)


def start(name: str) -> dict[str, Runner]:
    steps = STEPS.get(name, STEPS[""])
    return {label: Runner(loop, TASKS[name], steps.get(label, steps[""])) for label, loop in LOOPS.items()}


def race(name: str, runners: dict[str, Runner]) -> None:
    times = in_rounds({label: runner.take_turn for label, runner in runners.items()}, ROUNDS)
    print(name)
    report_over("labrig", times, LOOPS)
    waiting = [turn.waiting for turn in runners["labrig"].turns[1:]]
    print(f"the GPU waits for labrig's data: {statistics.mean(waiting):.1%} (at most {max(waiting):.1%})")
    for runner in runners.values():
        runner.close()


if __name__ == "__main__":
    need_shared()
    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    print(torch.cuda.get_device_name(), flush=True)
    with scratch_project():
        races = {name: start(name) for name in sys.argv[1:] or TASKS}  # they compile side by side
        for runners in races.values():
            for runner in runners.values():
                runner.pipe.recv()  # the first turn
        for name, runners in races.items():
            race(name, runners)
