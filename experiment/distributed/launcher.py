"""Starting the current command several times on this machine, as torchrun would."""

import logging
import os
import signal
import sys
from types import FrameType

import torch
import torch.distributed as dist

from concern.errors import InputError, RunError
from concern.parent_process import PARENT_PID_VARIABLE, pass_signal
from concern.stdio import drop_blocked_outputs
from data.loading.worker_processes import STOP_SIGNALS, usable_cores
from experiment.distributed import BASE_PORT
from experiment.distributed.devices import choose_device
from experiment.distributed.rendezvous import HAS_LIBUV, require_distributed

# This variable gives the processes the time at which the command began, from which the time limit counts.
START_TIME_VARIABLE = "LABRIG_STARTED"


def process_count(device_name: str, requested: int | None, limit: int | None) -> int:
    """Return the number of processes to start, which by default is one for each visible GPU.

    Args:
        requested: The value of `--num-gpus`. InputError is raised if there are GPUs, but fewer than that.
        limit: The most processes that there is work for. It caps only the default.
    """
    gpu_count = torch.cuda.device_count() if device_name in ("auto", "cuda") else 0
    if requested is None:
        return max(min(gpu_count, limit or gpu_count), 1)
    if requested > gpu_count > 0:
        raise InputError(
            f"--num-gpus {requested}: torch finds {gpu_count} here; ask for fewer, or add --device cpu"
        )
    if not gpu_count:
        choose_device(device_name)  # A missing device is then reported once, and not by each process.
    return requested


def launch(count: int, port_offset: int | None, start_time: float) -> int:
    """Run the current command in `count` processes, wait for them, and return the status to exit with.

    Args:
        port_offset: The value of `--port-offset`, which is added to BASE_PORT. With None, any free port is
            used.
        start_time: When the command began, by `time.monotonic`. The time limit counts from then.
    """
    require_distributed()
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    store = open_store(port_offset)
    environments = {rank: process_variables(rank, count, store.port, start_time) for rank in range(count)}
    arguments = dict.fromkeys(range(count), tuple(sys.orig_argv[1:]))
    processes = start_processes(
        "labrig", sys.executable, arguments, environments, DefaultLogsSpecs(os.devnull)
    )
    received_signals: list[int] = []

    def forward_signal(number: int, frame: FrameType | None) -> None:
        """Send a signal that the launcher received to all its processes, and record it for `exit_status`."""
        received_signals.append(number)
        for pid in processes.pids().values():
            pass_signal(pid, number)

    # torch's own handlers allow 30 seconds, which may not be enough to finish a step and save.
    posix_signals = [getattr(signal, name) for name in ("SIGHUP", "SIGQUIT") if hasattr(signal, name)]
    for number in (*STOP_SIGNALS, *posix_signals):
        signal.signal(number, forward_signal)
    outcome = processes.wait(period=0.05)
    assert outcome
    if outcome.failures:  # The launcher's own last words must not keep it from ending.
        drop_blocked_outputs()
    failures = {rank: failure.exitcode for rank, failure in outcome.failures.items()}
    return exit_status(failures, received_signals)


def process_variables(rank: int, count: int, port: int, start_time: float) -> dict[str, str]:
    """Return the environment variables to add for one of the `count` processes that are launched."""
    thread_count = max(min(torch.get_num_threads(), usable_cores()) // count, 1)
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or thread_count,
        # The processes must agree on the order of a set of strings, from which a vocabulary may be numbered.
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or 0,
        PARENT_PID_VARIABLE: os.getpid(),
        START_TIME_VARIABLE: start_time,
    }
    return {name: str(value) for name, value in variables.items()}


def open_store(port_offset: int | None) -> "dist.TCPStore":
    """Start the TCPStore for the launched processes' rendezvous. Without an offset, any free port is used."""
    port = 0 if port_offset is None else BASE_PORT + port_offset
    try:
        return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, use_libuv=HAS_LIBUV)
    except RuntimeError:  # torch 2.6 does not raise the more exact DistError.
        raise InputError(
            f"port {port} is in use; give another --port-offset, or leave it out to take a free port"
        ) from None


def exit_status(failures: dict[int, int], received_signals: list[int]) -> int:
    """Return the launcher's exit status: that of the process that failed first, or 0 if none failed.

    The other processes end with status 1 or by the launcher's SIGTERM, so the highest status is the original
    failure's. Raise RunError if a process was killed by a signal that did not come through the launcher.

    Args:
        failures: The exit status of each rank that failed, which is −N for a death by signal N.
        received_signals: The signals that the launcher received and forwarded.
    """
    for rank, status in failures.items():
        if status >= 0:
            continue
        signal_number = -status
        if signal_number in received_signals:
            return 128 + signal_number
        follows_another_failure = signal_number == signal.SIGTERM and max(failures.values()) >= 0
        if not follows_another_failure:
            advice = "; the system may have run out of memory" if signal_number == signal.SIGKILL else ""
            raise RunError(f"process {rank} was killed by {signal.Signals(signal_number).name}{advice}")
    return max(failures.values(), default=0)
