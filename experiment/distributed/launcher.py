"""Starting this same command several times on this machine, as torchrun would."""

import logging
import os
import signal
import sys
from types import FrameType

import torch
import torch.distributed as dist

from concern.errors import InputError, RunError
from concern.parent_process import PARENT_PID_VARIABLE, pass_signal
from data.loading.workers import STOP_SIGNALS, usable_cores
from experiment.distributed import BASE_PORT
from experiment.distributed.devices import choose_device
from experiment.distributed.joining import HAS_LIBUV, require_distributed

STARTED = "LABRIG_STARTED"  # when the command began, for the time limit


def process_count(device_name: str, asked: int | None, most: int | None) -> int:
    """By default, one for each visible GPU that there is work for."""
    gpus = torch.cuda.device_count() if device_name in ("auto", "cuda") else 0
    if asked is None:
        return max(min(gpus, most or gpus), 1)
    if asked > gpus > 0:
        raise InputError(f"--num-gpus {asked}: torch finds {gpus} here; ask for fewer, or add --device cpu")
    if not gpus:
        choose_device(device_name)  # one that is not there is told once, not by each process
    return asked


def launch(count: int, port_offset: int | None, started: float) -> int:
    """Returns the status to exit with."""
    require_distributed()
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    store = open_store(port_offset)
    shared = {
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS")
        or max(min(torch.get_num_threads(), usable_cores()) // count, 1),
        PARENT_PID_VARIABLE: os.getpid(),
        STARTED: started,
    }
    environments = {
        rank: {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        for rank in range(count)
    }
    words = dict.fromkeys(range(count), tuple(sys.orig_argv[1:]))
    processes = start_processes("labrig", sys.executable, words, environments, DefaultLogsSpecs(os.devnull))
    received: list[int] = []

    def forward_signal(number: int, frame: FrameType | None) -> None:
        received.append(number)
        for pid in processes.pids().values():
            pass_signal(pid, number)

    # torch's own handlers allow 30 seconds, which may not be enough to finish a step and save.
    for number in [
        *STOP_SIGNALS,
        *(getattr(signal, one) for one in ("SIGHUP", "SIGQUIT") if hasattr(signal, one)),
    ]:
        signal.signal(number, forward_signal)
    outcome = processes.wait(period=0.05)
    assert outcome
    return exit_status({rank: one.exitcode for rank, one in outcome.failures.items()}, received)


def open_store(port_offset: int | None) -> "dist.TCPStore":
    """Port 0 is any free one."""
    port = 0 if port_offset is None else BASE_PORT + port_offset
    try:
        return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, use_libuv=HAS_LIBUV)
    except RuntimeError:  # torch 2.6 raises no DistError yet
        raise InputError(
            f"port {port} is in use; give another --port-offset, or leave it out to take a free port"
        ) from None


def exit_status(failures: dict[int, int], received: list[int]) -> int:
    """That of the process which ended first. The rest end with 1, or by the launcher's SIGTERM."""
    for rank, status in failures.items():
        if -status in received:
            return 128 - status
        if status < 0 and (status != -signal.SIGTERM or max(failures.values()) < 0):
            advice = "; the system may have run out of memory" if status == -signal.SIGKILL else ""
            raise RunError(f"process {rank} was killed by {signal.Signals(-status).name}{advice}")
    return max(failures.values(), default=0)
