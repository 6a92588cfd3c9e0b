"""Time a whole training step on a GPU in labrig, in a hand-written eager bf16 loop, and in Lightning."""

import statistics

from benchmarks.gpu_loops import Workload, by_hand, with_labrig, with_lightning
from benchmarks.gpu_turns import TRIAL_STEPS, LoopProcess, parse_arguments, time_in_turns, wait_until_warm
from benchmarks.harness import SHARED, need_shared, report, scratch_project

BACKBONE = "structure.builder.model.backbone={{class: {}, pretrained: false}}"
LANGUAGE = ["precision=bf16", "train.cuda_graph=true"]
WORKLOADS = {
    "language": Workload("language", LANGUAGE),
    "compiled_language": Workload("language", [*LANGUAGE, "train.compile=true"]),
    "plain": Workload(
        "icdar2015_fast", [BACKBONE.format("resnet18"), "train.scheduler.parameter_groups=null"]
    ),
    "deformable": Workload("icdar2015_fast", [BACKBONE.format("deformable_resnet18")]),
}
TARGETS = {"language": "15×", "compiled_language": "15×", "deformable": "4×"}  # These are for "by hand".
TRIAL_OVERRIDES = {
    "language": ["text.length=8"],
    "icdar2015_fast": ["train_data.processes.RandomWindow.size=[64,64]", "train.data_loader.num_workers=0"],
}
LOOPS = {"labrig": with_labrig, "by hand": by_hand, "Lightning": with_lightning}


def steps_in_turn(recipe: str, loop_name: str) -> tuple[int, int]:
    """Return the numbers of untimed and of timed steps that a loop takes in each turn.

    labrig's untimed steps use up more batches than 12 workers fetch ahead.
    """
    if recipe == "language":
        return (10, 200) if loop_name == "labrig" else (4, 12)
    return (40, 50) if loop_name == "labrig" else (4, 6)


def start_loops(workload: Workload, is_trial: bool) -> dict[str, LoopProcess]:
    """Start a process for each loop on one workload, and return the processes by the names of their loops."""
    recipe, overrides = workload
    tiny = ["train.compile=false", "train.data_loader.batch_size=2", *TRIAL_OVERRIDES[recipe]]
    workload = Workload(recipe, [f"load_root={SHARED / 'data'}", *overrides, *(tiny if is_trial else ())])
    return {
        name: LoopProcess(loop, workload, TRIAL_STEPS if is_trial else steps_in_turn(recipe, name))
        for name, loop in LOOPS.items()
    }


def compare_loops(workload_name: str, processes: dict[str, LoopProcess], is_trial: bool) -> None:
    """Time the loops in turn, and print each one's time over labrig's."""
    times = time_in_turns(processes, is_trial)
    print(workload_name)
    for name, target in {"by hand": TARGETS.get(workload_name, ""), "Lightning": ""}.items():
        report(f"{name}, over labrig", list(zip(times[name], times["labrig"], strict=True)), target)
    shares = [turn.idle_share for turn in processes["labrig"].turns[1:]]
    print(f"the GPU waits for labrig's data: {statistics.mean(shares):.1%} (at most {max(shares):.1%})")


if __name__ == "__main__":
    need_shared()
    arguments = parse_arguments(WORKLOADS)
    with scratch_project():
        # All processes start at once, so that they compile side by side.
        started = {name: start_loops(WORKLOADS[name], arguments.trial) for name in arguments.names}
        for processes in started.values():
            wait_until_warm(processes.values())
        for name, processes in started.items():
            compare_loops(name, processes, arguments.trial)
