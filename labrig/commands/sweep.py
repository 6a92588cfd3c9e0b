import os
import signal
import subprocess
import sys
from argparse import Namespace
from types import FrameType

from concern.errors import InputError
from concern.parent_process import PARENT_PID_VARIABLE, pass_signal
from concern.streams import tell
from data.workers import STOP_SIGNALS
from experiment.distributed.launcher import process_count
from experiment.distributed.ranks import is_launched
from experiment.workflows.sweep import Point, plan
from labrig import flags
from labrig.commands.compare import show
from labrig.commands.shared import files_and_overrides, recipe_for


def run(arguments: Namespace) -> int:
    if is_launched():
        raise InputError("a sweep starts its own processes; leave out the launcher, and give --num-gpus")
    for flag, value in flags.given(flags.TRAIN, arguments).items():
        if flag.value in ("N", "P", "RATE") and "," in value:
            if isinstance(flag.paths, str):
                path = flag.paths
            else:
                path = ".".join(next(iter(flag.paths(lambda keys: None)), ["PATH"]))
            raise InputError(f"{flag.long} takes one value; to sweep it, write {path}={value}")
    files, words = files_and_overrides(arguments)
    points = plan(words, lambda overrides: recipe_for(files, overrides, arguments, flags.TRAIN))
    first = recipe_for(files, points[0].overrides, arguments, flags.TRAIN)
    process_count(
        first.setting("device", default="auto"), arguments.num_gpus, None
    )  # too many are refused once, not by each point
    if arguments.print_config_only or arguments.origins:
        for point in points:
            recipe = recipe_for(files, point.overrides, arguments, flags.TRAIN)
            print(f"--- # {point.label}\n{recipe.yaml(arguments.origins)}", end="")
        return 0
    configs = [f"--config={file}" for file in files]
    sweep = Sweep([sys.executable, "-P", "-m", "labrig", "train", *configs, *passed_on(arguments)])
    for number, point in enumerate(points, 1):
        heading = f"\npoint {number} of {len(points)}: {point.label}"
        if point.status == "finished":
            tell(f"{heading} has finished already")
        else:
            tell(heading)
            sweep.train(point)
        if sweep.heard:
            tell(f"\nThe sweep stopped at point {number}. The same command goes on from there.")
            return 128 + sweep.heard
    if runs := [point.run for point in points if point.run]:
        tell("")
        show(runs, arguments)
    if waiting := [point.label for point in points if point.status == "stopped"]:
        tell(f"\nStopped before the end: {'; '.join(waiting)}. The same command goes on with them.")
    if sweep.failed:
        tell(f"\nerror: these points failed: {'; '.join(sweep.failed)}. The same command tries them again.")
    return 1 if sweep.failed else 0


def passed_on(arguments: Namespace) -> list[str]:
    words = []
    for flag, value in flags.given(flags.TRAIN, arguments).items():
        if flag.value:
            words.append(f"{flag.long}={value}")
        elif value:
            words.append(flag.long)
        else:
            words.append(f"--no-{flag.long[2:]}")
    numbers = {"--num-gpus": arguments.num_gpus, "--port-offset": arguments.port_offset}
    return words + [f"{name}={number}" for name, number in numbers.items() if number is not None]


class Sweep:
    """Trains each point in a process of its own, so that no crash, leak or global state reaches the next."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.failed: list[str] = []
        self.heard: int | None = None
        self.process: subprocess.Popen[bytes] | None = None
        for number in STOP_SIGNALS:
            signal.signal(number, self.pass_on)

    def pass_on(self, number: int, frame: FrameType | None) -> None:
        self.heard = number
        if self.process and self.process.poll() is None:
            pass_signal(self.process.pid, number)

    def train(self, point: Point) -> None:
        words = [*self.command, *point.overrides, f"--tag={point.tag}", "--resume=auto"]
        # Standard output is for the comparison alone.
        self.process = subprocess.Popen(
            words, stdout=sys.stderr, env=os.environ | {PARENT_PID_VARIABLE: str(os.getpid())}
        )
        if self.heard:
            pass_signal(self.process.pid, self.heard)
        if (status := self.process.wait()) and status - 128 not in STOP_SIGNALS:
            self.failed.append(point.label)
