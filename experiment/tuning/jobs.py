"""Training several runs, each in a new process that has its share of the machine."""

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
from concern.stdio import print_message
from data.loading.worker_processes import STOP_SIGNALS, usable_cores
from experiment.distributed.launcher import process_count

POLL_SECONDS = 0.02
SHOWN_BYTES = 3000  # This much of the end of a failed job's output is shown.


@dataclass
class MachineShare:
    """The flags and environment variables that confine one job to its part of the cores and GPUs."""

    flags: list[str]
    environment: dict[str, str]


def share_machine(
    job_count: int, device: str, processes: int | None, port_offset: int | None
) -> list[MachineShare]:
    """Divide the cores and GPUs among the jobs that run at a time, and return each job's share.

    The shares are equal, so that a result does not depend on which one its job gets. Jobs share GPUs if there
    are too few. `processes` and `port_offset` are the user's --num-gpus and --port-offset, if given.
    """
    process_count(device, processes, None)  # This refuses too many processes once, before each job would.
    gpus = visible_gpus() if device in ("auto", "cuda") else []
    gpus_each = processes or max(len(gpus) // job_count, 1)
    threads = max(min(torch.get_num_threads(), usable_cores()) // (job_count * gpus_each), 1)
    shares = []
    for index in range(job_count):
        flags, environment = [], {}
        if processes is not None:
            flags.append(f"--num-gpus={processes}")
        if port_offset is not None:
            flags.append(f"--port-offset={port_offset + index}")
        if job_count > 1:
            environment["OMP_NUM_THREADS"] = str(threads)
            environment["MKL_NUM_THREADS"] = str(threads)  # torch prefers this variable, if it is set.
        if job_count > 1 and gpus:
            job_gpus = [gpus[(index * gpus_each + offset) % len(gpus)] for offset in range(gpus_each)]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(job_gpus)
        shares.append(MachineShare(flags, environment))
    return shares


def visible_gpus() -> list[str]:
    """Return the names of the usable GPUs, as CUDA_VISIBLE_DEVICES takes them. A cluster may have set it."""
    count = torch.cuda.device_count()
    if names := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in names.split(",")][:count]
    return [str(index) for index in range(count)]


@dataclass
class Job:
    """One run of a sweep or a search that is to be trained.

    Args:
        label: The job's name in messages.
        arguments: What follows `labrig train FILE` on its command line.
        on_exit: Is called with the process's exit status, or −N if signal N killed it. It returns whether
            the job ended with an error.
        resumes: Whether the run exists already, and is to be continued.
        environment: Further environment variables for the process.
    """

    label: str
    arguments: list[str]
    on_exit: Callable[[int], bool]
    resumes: bool
    environment: dict[str, str] = field(default_factory=dict)


class JobSource(Protocol):
    """A sweep or a search, which hands out its jobs one at a time."""

    def next_job(self) -> Job | None:
        """Return the next job, or None if there is none for now. It is called whenever one could start."""


class JobProcess:
    """The process that trains one job, which starts when this object is made.

    Unless the job `is_alone`, its output is held back and shown only if it fails. Its run has the same
    messages in output.log.
    """

    def __init__(self, command: list[str], job: Job, share: MachineShare, is_alone: bool) -> None:
        self.job = job
        self.output = None if is_alone else tempfile.TemporaryFile()  # noqa: SIM115
        command_line = [*command, *share.flags, *job.arguments]
        if job.resumes:
            command_line.append("--resume=auto")
        self.process = subprocess.Popen(
            command_line,
            stdout=self.output or sys.stderr,  # Standard output is kept for the comparison at the end.
            stderr=self.output,
            env=os.environ | share.environment | job.environment | {PARENT_PID_VARIABLE: str(os.getpid())},
        )

    def finish(self) -> None:
        """Give the ended process's exit status to its job, and show its held-back output if it failed."""
        has_failed = self.job.on_exit(self.process.returncode)
        if self.output is None:
            return
        with self.output:
            if has_failed:
                size = self.output.seek(0, os.SEEK_END)
                self.output.seek(max(size - SHOWN_BYTES, 0))
                ending = self.output.read().decode(errors="replace").rstrip()
                print_message(f"{self.job.label} failed, and its output ends with:\n{ending}")


def was_stopped_by_signal(exit_status: int) -> bool:
    """Return whether a job's exit status shows that a signal, such as Ctrl-C, asked it to stop.

    A run that is training handles signal N and exits with 128 + N. Before that it dies of it, which gives −N.
    """
    return exit_status - 128 in STOP_SIGNALS or -exit_status in STOP_SIGNALS


class JobRunner:
    """Runs jobs, as many at a time as there are shares of the machine.

    Each job has a new process, so that no crash, leak or global state of one reaches the next. From its
    construction on, the runner handles this process's stop signals, and passes them on to all running jobs.

    Args:
        command: The start of every job's command line.
    """

    def __init__(self, command: list[str], shares: Sequence[MachineShare]) -> None:
        self.command = command
        self.shares = shares
        self.running: dict[int, JobProcess] = {}  # The keys are indices into `shares`.
        self.stop_signal: int | None = None
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_stop_signal)

    def handle_stop_signal(self, number: int, frame: FrameType | None) -> None:
        """Remember the signal, so that no further job starts, and send it to every running job."""
        self.stop_signal = number
        for job in self.running.values():
            if job.process.returncode is None:
                pass_signal(job.process.pid, number)

    def run(self, source: JobSource) -> None:
        """Run the source's jobs until it has no more, or until a signal has stopped them."""
        self.start_jobs(source)
        while self.running:
            time.sleep(POLL_SECONDS)
            ended_indices = [index for index, job in self.running.items() if job.process.poll() is not None]
            for index in ended_indices:
                self.running.pop(index).finish()
            if ended_indices:
                self.start_jobs(source)

    def start_jobs(self, source: JobSource) -> None:
        """Start a job on each idle share of the machine, unless a stop signal has come."""
        for index, share in enumerate(self.shares):
            if index in self.running:
                continue
            if self.stop_signal or not (job := source.next_job()):
                return
            self.running[index] = JobProcess(self.command, job, share, is_alone=len(self.shares) == 1)
            if self.stop_signal:  # The signal came while the process was being started.
                pass_signal(self.running[index].process.pid, self.stop_signal)
