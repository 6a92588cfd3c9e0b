"""Training several runs, each in a process of its own, on its share of the machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Protocol

import torch

from concern.parent_process import PARENT_PID_VARIABLE, pass_signal
from concern.streams import tell
from data.loading.workers import STOP_SIGNALS, usable_cores
from experiment.distributed.launcher import process_count

POLL_SECONDS = 0.02
SHOWN_BYTES = 3000  # of a failed job's output


@dataclass
class Slot:
    """What one of the jobs that run at a time is given."""

    flags: list[str]
    environment: dict[str, str]


def share_machine(jobs: int, device: str, processes: int | None, port_offset: int | None) -> list[Slot]:
    """Equal shares, so that a result does not depend on the slot. Jobs share GPUs if there are too few."""
    process_count(device, processes, None)  # too many are refused once, and not by each job
    gpus = visible_gpus() if device in ("auto", "cuda") else []
    gpus_each = processes or max(len(gpus) // jobs, 1)
    threads = max(min(torch.get_num_threads(), usable_cores()) // (jobs * gpus_each), 1)
    slots = []
    for index in range(jobs):
        slot = Slot([], {})
        if processes is not None:
            slot.flags.append(f"--num-gpus={processes}")
        if port_offset is not None:
            slot.flags.append(f"--port-offset={port_offset + index}")
        if jobs > 1:
            slot.environment["OMP_NUM_THREADS"] = str(threads)
            slot.environment["MKL_NUM_THREADS"] = str(threads)  # torch prefers it, if it is set
        if jobs > 1 and gpus:
            own = [gpus[(index * gpus_each + place) % len(gpus)] for place in range(gpus_each)]
            slot.environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        slots.append(slot)
    return slots


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them, which a scheduler may have set."""
    count = torch.cuda.device_count()
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in listed.split(",")][:count]
    return [str(index) for index in range(count)]


@dataclass
class Job:
    """A run to train.

    Args:
        words: They follow `labrig train FILE`.
        after: Gets the exit status, or −N for a death by signal N. Returns whether that is an error.
    """

    label: str
    words: list[str]
    after: Callable[[int], bool]
    resumes: bool
    environment: dict[str, str] = field(default_factory=dict)


class Work(Protocol):
    def next_job(self) -> Job | None:
        """Called whenever a slot is free."""


class Process:
    """The output of one of several is kept back, and shown only if it fails. Its run has it in output.log."""

    def __init__(self, command: list[str], job: Job, slot: Slot, is_alone: bool) -> None:
        self.job = job
        self.output = None if is_alone else tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *slot.flags, *job.words, *(["--resume=auto"] if job.resumes else [])],
            stdout=self.output or sys.stderr,  # standard output is for the comparison alone
            stderr=self.output,
            env=os.environ | slot.environment | job.environment | {PARENT_PID_VARIABLE: str(os.getpid())},
        )

    def finish(self) -> None:
        is_error = self.job.after(self.process.returncode)
        if self.output:
            with self.output:
                if is_error:
                    self.output.seek(max(self.output.seek(0, os.SEEK_END) - SHOWN_BYTES, 0))
                    ending = self.output.read().decode(errors="replace").rstrip()
                    tell(f"{self.job.label} failed, and its output ends with:\n{ending}")


def is_stop(status: int) -> bool:
    """Whether a signal asked the process to stop. Before it trains, it does not handle one."""
    return status - 128 in STOP_SIGNALS or -status in STOP_SIGNALS


class Jobs:
    """No crash, leak or global state of one job reaches the next. A stop signal is passed on to all."""

    def __init__(self, command: list[str], slots: Sequence[Slot]) -> None:
        self.command, self.slots = command, slots
        self.running: dict[int, Process] = {}  # by slot
        self.heard: int | None = None
        for number in STOP_SIGNALS:
            signal.signal(number, self.pass_on)

    def pass_on(self, number: int, frame: FrameType | None) -> None:
        self.heard = number
        for one in self.running.values():
            if one.process.returncode is None:
                pass_signal(one.process.pid, number)

    def run(self, work: Work) -> None:
        """Until there is no more work, or a signal has stopped the jobs."""
        self.fill_slots(work)
        while self.running:
            time.sleep(POLL_SECONDS)
            ended = [index for index, one in self.running.items() if one.process.poll() is not None]
            for index in ended:
                self.running.pop(index).finish()
            if ended:
                self.fill_slots(work)

    def fill_slots(self, work: Work) -> None:
        for index, slot in enumerate(self.slots):
            if index in self.running:
                continue
            if self.heard or not (job := work.next_job()):
                return
            self.running[index] = Process(self.command, job, slot, is_alone=len(self.slots) == 1)
            if self.heard:  # while it was being started
                pass_signal(self.running[index].process.pid, self.heard)
