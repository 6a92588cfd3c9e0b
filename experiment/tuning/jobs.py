"""Training the runs of a sweep or a search, each in a subprocess with its own part of the cores and GPUs."""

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
from concern.stdio import drop_blocked_outputs, print_message
from data.loading.worker_processes import STOP_SIGNALS, usable_cores
from experiment.distributed.launcher import process_count

POLL_SECONDS = 0.02
OUTPUT_TAIL_BYTES = 3000  # When a job fails, this many bytes from the end of its output are printed.


@dataclass
class JobResources:
    """The flags and environment variables that confine one job to its part of the cores and GPUs."""

    flags: list[str]
    environment: dict[str, str]


def divide_machine(
    job_count: int, device: str, processes: int | None, port_offset: int | None
) -> list[JobResources]:
    """Divide the CPU cores and GPUs among `job_count` concurrent jobs, and return each job's resources.

    All jobs get equal resources, so that a run's result does not depend on where it is scheduled. If there
    are too few GPUs, several jobs use the same GPU.

    Args:
        processes: The number of processes for each job, from --num-gpus, or None if that was not given.
        port_offset: The user's --port-offset, or None. Each job adds its index, to get a port of its own.
    """
    process_count(device, processes, None)  # Refuse too many processes here, instead of in every job.
    gpus = visible_gpus() if device in ("auto", "cuda") else []
    gpus_each = processes or max(len(gpus) // job_count, 1)
    threads = max(min(torch.get_num_threads(), usable_cores()) // (job_count * gpus_each), 1)
    allocations = []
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
        allocations.append(JobResources(flags, environment))
    return allocations


def visible_gpus() -> list[str]:
    """Return the IDs of the usable GPUs, in the form that CUDA_VISIBLE_DEVICES takes.

    If that variable is already set, as by a cluster's scheduler, the IDs come from it.
    """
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
        on_exit: A callback that receives the process's exit status, which is −N if signal N killed the
            process. It returns whether the job ended with an error.
        resumes: Whether the run exists already, and is to be resumed.
        environment: Extra environment variables for the process.
    """

    label: str
    arguments: list[str]
    on_exit: Callable[[int], bool]
    resumes: bool
    environment: dict[str, str] = field(default_factory=dict)


class JobSource(Protocol):
    """A sweep or a search, which hands out its jobs one at a time."""

    def next_job(self) -> Job | None:
        """Return the next job to start, or None if there is none for now.

        The JobRunner calls this whenever it has room for another job.
        """


class JobProcess:
    """The subprocess that trains one job. Constructing this object starts the subprocess.

    `is_alone` says that jobs run one at a time, and the output then goes straight to standard error.
    Otherwise the output is captured, and printed only if the job fails. The run's output.log has the same
    messages.
    """

    def __init__(self, command: list[str], job: Job, resources: JobResources, is_alone: bool) -> None:
        """Start the subprocess that trains `job`. Its output is captured unless `is_alone`.

        `command` is the start of its command line, and `is_alone` says that jobs run one at a time.
        """
        self.job = job
        # The file must stay open while the subprocess writes to it, so no `with` block is used.
        self.output = None if is_alone else tempfile.TemporaryFile()  # noqa: SIM115
        command_line = [*command, *resources.flags, *job.arguments]
        if job.resumes:
            command_line.append("--resume=auto")
        self.process = subprocess.Popen(
            command_line,
            stdout=self.output or sys.stderr,  # Standard output is kept for the comparison at the end.
            stderr=self.output,
            env=os.environ
            | resources.environment
            | job.environment
            | {PARENT_PID_VARIABLE: str(os.getpid())},
        )

    def finish(self) -> None:
        """Call the job's `on_exit` once its process has exited. On failure, print its captured output."""
        has_failed = self.job.on_exit(self.process.returncode)
        if self.output is None:
            return
        with self.output:
            if has_failed:
                size = self.output.seek(0, os.SEEK_END)
                self.output.seek(max(size - OUTPUT_TAIL_BYTES, 0))
                ending = self.output.read().decode(errors="replace").rstrip()
                print_message(f"{self.job.label} failed, and its output ends with:\n{ending}")


def was_stopped_by_signal(exit_status: int) -> bool:
    """Return whether a job's exit status shows that a signal, such as Ctrl-C, asked it to stop.

    Once training has begun, a run handles signal N and exits with 128 + N. During start-up the signal kills
    the process, and `subprocess` reports −N.
    """
    return exit_status - 128 in STOP_SIGNALS or -exit_status in STOP_SIGNALS


class JobRunner:
    """Runs the jobs of a sweep or a search in subprocesses, several at a time.

    Each job has a new process, so that no crash, leak or global state of one job affects the next. The
    constructor installs handlers for this process's stop signals, which forward them to all running jobs.

    Args:
        command: The start of every job's command line.
        allocations: The cores and GPUs for each concurrent job. Its length is how many jobs run at a time.
    """

    def __init__(self, command: list[str], allocations: Sequence[JobResources]) -> None:
        """Prepare to run one job at a time on each of `allocations`, and install the stop signals' handlers.

        `command` is the start of every job's command line.
        """
        self.command = command
        self.allocations = allocations
        self.running: dict[int, JobProcess] = {}  # The keys are indices into `allocations`.
        self.stop_signal: int | None = None
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_stop_signal)

    def handle_stop_signal(self, number: int, frame: FrameType | None) -> None:
        """Remember the signal, so that no further job starts, and send it to every running job."""
        self.stop_signal = number
        for job in self.running.values():
            if job.process.returncode is None:
                pass_signal(job.process.pid, number)
        drop_blocked_outputs()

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
        """Start jobs until every allocation of cores and GPUs is in use, unless a stop signal has arrived."""
        for index, resources in enumerate(self.allocations):
            if index in self.running:
                continue
            if self.stop_signal or not (job := source.next_job()):
                return
            self.running[index] = JobProcess(
                self.command, job, resources, is_alone=len(self.allocations) == 1
            )
            if self.stop_signal:  # The signal came while the process was being started.
                pass_signal(self.running[index].process.pid, self.stop_signal)
