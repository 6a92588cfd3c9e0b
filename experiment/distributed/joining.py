"""Joining the group that a launcher has started."""

import atexit
import gc
import logging
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from concern.errors import InputError, RunError
from concern.parent_process import exit_with_parent
from experiment.distributed.devices import choose_device, device_of_process
from experiment.distributed.group import MESSAGE_TIMEOUT, Group
from experiment.distributed.hangs import HangWatch, Pulse
from experiment.distributed.ranks import (
    NEEDED,
    current_rank,
    is_connected,
    is_under_torchrun,
    launcher_variables,
)
from experiment.distributed.watchdog import Watchdog

log = logging.getLogger("labrig")

JOIN_TIMEOUT = timedelta(minutes=10)
CONNECT_SECONDS = 12  # Gloo waits up to five times as long
HAS_LIBUV = sys.platform != "win32"  # which torch's store uses by default


@contextmanager
def join_group(device_name: str, hang_timeout: float | None = None) -> Iterator[tuple[Group, torch.device]]:
    """Join the other processes, if there are any. Gives the group and this process's device."""
    named = choose_device(device_name)
    device = device_of_process(named)
    rank, size = current_rank()
    watchdog, pulse = Watchdog(rank, size), Pulse()
    if size == 1:
        warn_of_missing_variables()
        if hang_timeout is None:
            yield Group(), device
            return
        with HangWatch(watchdog, pulse, hang_timeout).running():
            yield Group(watchdog=watchdog, pulse=pulse), device
        return
    require_distributed()
    protect_forks()
    with watchdog.running():
        if is_connected():
            # torch has no public way to reach the store of a group that the user's script made.
            store = fresh_store(dist.distributed_c10d._get_default_store(), rank, size)
        else:
            has_own_gpu = named.type == "cuda" and named.index is None  # as NCCL demands
            store = connect(rank, size, "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
        channel = dist.new_group(backend="gloo", timeout=MESSAGE_TIMEOUT)
        watchdog.attach(store)
        pulse.beat()
        with HangWatch(watchdog, pulse, hang_timeout).running():
            yield Group(rank, size, channel, watchdog, pulse), device
    dist.destroy_process_group(channel)


@cache
def protect_forks() -> None:
    """A forked data worker would crash if it collected an earlier run's group, whose threads it lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def warn_of_missing_variables() -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1" and (
        missing := [one for one in NEEDED if one not in os.environ]
    ):
        log.warning(f"WORLD_SIZE is set, but without {' and '.join(missing)} this process runs alone")


def require_distributed() -> None:
    if not dist.is_available():
        raise InputError("this build of torch has no `torch.distributed`; run one process, with -g 1")


def connect(rank: int, size: int, backend: str) -> "dist.Store":
    """Make torch's default group, which lasts as long as the process."""
    if is_under_torchrun():  # a killed torchrun would leave its workers running
        exit_with_parent(os.getppid())
    os.environ.update(launcher_variables())  # torch and other libraries read them there
    if not HAS_LIBUV:
        os.environ["USE_LIBUV"] = "0"
    try:
        shared = next(dist.rendezvous("env://", timeout=JOIN_TIMEOUT))[0]
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        fix = "; set MASTER_PORT to a free port" if "address already in use" in str(error).lower() else ""
        raise RunError(f"could not meet the other processes at {address}: {error}{fix}") from None
    store = fresh_store(shared, rank, size)
    try_gloo(store, rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=MESSAGE_TIMEOUT)
    atexit.register(disconnect)
    return store


def try_gloo(store: "dist.Store", rank: int, size: int) -> None:
    """All have reached the store, so they should connect at once. A real group would wait for hours."""
    try:
        timeout = timedelta(seconds=CONNECT_SECONDS + size / 10)
        trial: Any = dist.ProcessGroupGloo(dist.PrefixStore("trial", store), rank, size, timeout)
        trial.barrier().wait()
    except RuntimeError as error:
        raise RunError(
            f"process {rank} met the others, but Gloo cannot connect them. It listens at the address of each "
            f"machine's name, here `{socket.gethostname()}`, which may be a loopback address or behind a "
            "firewall. Set GLOO_SOCKET_IFNAME to the network interface that the machines share, such as "
            f"eth0; `ip address` lists them.\nGloo said: {error}"
        ) from None


def disconnect() -> None:
    if is_connected():
        dist.destroy_process_group()


def fresh_store(store: "dist.Store", rank: int, size: int) -> "dist.Store":
    """The store under a prefix that the main process makes up, and hands to each that takes a ticket.

    torchrun keeps its store when it restarts the workers, so they would find the addresses of the dead. Its
    count of restarts will not serve as a prefix, since that differs between machines.
    """
    if rank:
        name = store.get(f"labrig/ticket/{store.add('labrig/tickets', 1)}").decode()
        store.add(f"{name}/arrived", 1)
        store.wait([f"{name}/complete"])
        return dist.PrefixStore(name, store)
    name, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while (arrived := store.add(f"{name}/arrived", 0) + 1) < size:
        if time.monotonic() > deadline:
            raise RunError(f"only {arrived} of {size} processes have joined after {JOIN_TIMEOUT}")
        tickets = store.add("labrig/tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"labrig/ticket/{ticket}", name)
        answered = tickets
        time.sleep(0.01)
    store.set(f"{name}/complete", "")
    return dist.PrefixStore(name, store)
