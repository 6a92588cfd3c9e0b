"""The rendezvous: connecting the processes through a store, and creating torch's default process group."""

import atexit
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from concern.errors import InputError, RunError
from concern.parent_process import exit_with_parent
from experiment.distributed.group import MESSAGE_TIMEOUT
from experiment.distributed.ranks import (
    OPTIONAL_VARIABLES,
    is_connected,
    is_ranked_by_slurm,
    is_under_torchrun,
    launcher_variables,
)
from experiment.distributed.slurm import IGNORE_SLURM_VARIABLE, may_be_pty_task

log = logging.getLogger("labrig")

JOIN_TIMEOUT = timedelta(minutes=10)
PATIENCE_SECONDS = 30  # After this long a wait for the other processes, a warning says how to run alone.
CONNECT_SECONDS = 12  # Gloo waits up to five times as long.
HAS_LIBUV = sys.platform != "win32"  # torch's store uses libuv by default.
TICKET_COUNTER = "labrig/tickets"


def require_distributed() -> None:
    """Raise InputError if this build of torch cannot run several processes."""
    if not dist.is_available():
        raise InputError("this build of torch has no `torch.distributed`; run one process, with -g 1")


def connect(rank: int, size: int, backend: str) -> "dist.Store":
    """Initialise torch's default process group, which lasts as long as the process, and return its store."""
    uses_slurm = is_ranked_by_slurm()
    export_launcher_variables(uses_slurm)
    if is_under_torchrun():  # A killed torchrun would leave its workers running.
        exit_with_parent(os.getppid())
    advice = advice_on_running_alone(uses_slurm)
    with warning_of_long_wait(f"still waiting for the other processes at {master_address()}. {advice}"):
        shared_store = open_shared_store(rank, uses_slurm, advice)
        if uses_slurm and may_be_pty_task(os.environ):
            require_another_task(shared_store, size)
        store = prefixed_store(shared_store, rank, size, advice)
    require_gloo_connection(store, rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=MESSAGE_TIMEOUT)
    atexit.register(disconnect)
    return store


def disconnect() -> None:
    """Destroy torch's default process group, if there is one."""
    if is_connected():
        dist.destroy_process_group()


def export_launcher_variables(uses_slurm: bool) -> None:
    """Set RANK, WORLD_SIZE, MASTER_ADDR and so on in the environment, for torch and other libraries to read.

    `uses_slurm` says whether the values are derived from SLURM's variables.
    """
    variables = launcher_variables()
    if uses_slurm:  # Any other launcher's variables were inherited through srun, and do not apply.
        for name in OPTIONAL_VARIABLES:
            os.environ.pop(name, None)
    os.environ.update(variables)
    if not HAS_LIBUV:
        os.environ["USE_LIBUV"] = "0"


def master_address() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def advice_on_running_alone(uses_slurm: bool) -> str:
    """Return advice on how to run as a single process, for when the other processes do not show up."""
    if uses_slurm:
        return f"If the other SLURM tasks do not run this command, set {IGNORE_SLURM_VARIABLE}=1"
    return "If no launcher has started them, unset WORLD_SIZE"


@contextmanager
def warning_of_long_wait(message: str) -> Iterator[None]:
    """Log `message` as a warning if the block takes longer than PATIENCE_SECONDS."""
    timer = threading.Timer(PATIENCE_SECONDS, log.warning, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def open_shared_store(rank: int, uses_slurm: bool, advice: str) -> "dist.Store":
    """Return the TCPStore at MASTER_ADDR:MASTER_PORT, which rank 0 hosts unless the launcher does.

    `advice` ends the message of the RunError that is raised if the connection fails. `uses_slurm` says that
    the ranks are SLURM's tasks, with no launcher such as torchrun.
    """
    try:
        if not uses_slurm:
            return next(dist.rendezvous("env://", timeout=JOIN_TIMEOUT))[0]
        # torch's rendezvous would not return before all tasks have connected, which they may never do.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(
            host, port, is_master=rank == 0, timeout=JOIN_TIMEOUT, wait_for_workers=False, multi_tenant=True
        )
    except RuntimeError as error:
        is_port_busy = "address already in use" in str(error).lower()
        fix = "; set MASTER_PORT to a free port" if is_port_busy else f"\n{advice}"
        raise RunError(f"could not meet the other processes at {master_address()}: {error}{fix}") from None


def require_another_task(store: "dist.Store", task_count: int) -> None:
    """Raise InputError unless a second SLURM task reaches the store soon.

    Rank 0 calls this if it may be running in the terminal of `srun --pty`. A command typed there, for example
    at a Python prompt, is not run by the other tasks, so waiting for them would be pointless.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS - 1  # Fail just before the long-wait warning is due.
    while not store.check([TICKET_COUNTER]):
        if time.monotonic() > deadline:
            raise InputError(
                f"SLURM's variables say that this is the first of {task_count} tasks, but no other has come "
                f"within {PATIENCE_SECONDS} s. To run alone, as in the terminal of `srun --pty`, set "
                f"{IGNORE_SLURM_VARIABLE}=1. If the other tasks are only slow to start, unset SLURM_PTY_PORT"
            )
        time.sleep(0.01)


def require_gloo_connection(store: "dist.Store", rank: int, size: int) -> None:
    """Raise RunError unless Gloo can connect the processes.

    All of them have reached the store, so they should connect at once. A test group with a short timeout
    reveals a network problem in seconds, whereas the real process group would wait for hours.
    """
    try:
        timeout = timedelta(seconds=CONNECT_SECONDS + size / 10)
        test_group: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo_test", store), rank, size, timeout)
        test_group.barrier().wait()
    except RuntimeError as error:
        raise RunError(
            f"process {rank} met the others, but Gloo cannot connect them. It listens at the address of each "
            f"machine's name, here `{socket.gethostname()}`, which may be a loopback address or behind a "
            "firewall. Set GLOO_SOCKET_IFNAME to the network interface that the machines share, such as "
            f"eth0; `ip address` lists them.\nGloo said: {error}"
        ) from None


def prefixed_store(store: "dist.Store", rank: int, size: int, advice: str = "") -> "dist.Store":
    """Wait for all processes, and return `store` under a key prefix that no earlier group has used.

    torchrun keeps its store when it restarts the processes, so without a new prefix they would find the
    dead processes' addresses. torchrun's restart count cannot be the prefix, as it differs between machines.

    Args:
        advice: The end of the error message, if some processes never come.
    """
    prefix = hand_out_prefix(store, size, advice) if rank == 0 else receive_prefix(store)
    return dist.PrefixStore(prefix, store)


def hand_out_prefix(store: "dist.Store", size: int, advice: str) -> str:
    """On rank 0, create a random key prefix, send it to the other ranks, and return it once all have it.

    Each other rank takes a ticket, which is the next number of a counter in the store, and reads the prefix
    from that ticket's key. So no rank can read the prefix of an earlier group. `size` is the world size, and
    `advice` ends the error message if some ranks never come.
    """
    prefix = uuid.uuid4().hex
    answered_count = 0
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while (arrived_count := store.add(f"{prefix}/arrived", 0) + 1) < size:
        if time.monotonic() > deadline:
            message = f"only {arrived_count} of {size} processes have joined after {JOIN_TIMEOUT}. {advice}"
            raise RunError(message.rstrip())
        ticket_count = store.add(TICKET_COUNTER, 0)
        for ticket in range(answered_count + 1, ticket_count + 1):
            store.set(f"labrig/ticket/{ticket}", prefix)
        answered_count = ticket_count
        time.sleep(0.01)
    store.set(f"{prefix}/complete", "")
    return prefix


def receive_prefix(store: "dist.Store") -> str:
    """On a rank other than 0, get the key prefix from `hand_out_prefix`, and wait until all ranks have it.

    The rank takes a ticket, which is the next number of a counter in the store. Rank 0 then posts the prefix
    under that ticket's key.
    """
    ticket = store.add(TICKET_COUNTER, 1)
    prefix = store.get(f"labrig/ticket/{ticket}").decode()
    store.add(f"{prefix}/arrived", 1)
    store.wait([f"{prefix}/complete"])
    return prefix
