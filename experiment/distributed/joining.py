"""Joining the group that a launcher has started."""

import atexit
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from concern.errors import RunError
from concern.parent_process import exit_with_parent
from experiment.distributed.devices import choose_device, device_of_process
from experiment.distributed.group import Group
from experiment.distributed.ranks import current_rank, is_connected
from experiment.distributed.watchdog import Watchdog

JOIN_TIMEOUT = timedelta(minutes=10)
# A death shows at once, so this ends only a hang. The others wait while the main one builds, scores or saves.
MESSAGE_TIMEOUT = timedelta(hours=2)


@contextmanager
def join_group(device_name: str) -> Iterator[tuple[Group, torch.device]]:
    """Join the other processes, if there are any. Gives the group and this process's device."""
    named = choose_device(device_name)
    device = device_of_process(named)
    rank, size = current_rank()
    if size == 1:
        yield Group(), device
        return
    watchdog = Watchdog(rank, size)
    with watchdog.running():
        if is_connected():
            # torch has no public way to reach the store of a group that the user's script made.
            store = fresh_store(dist.distributed_c10d._get_default_store(), rank, size)
        else:
            has_own_gpu = named.type == "cuda" and named.index is None  # as NCCL demands
            store = connect(rank, size, "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
        channel = dist.new_group(backend="gloo", timeout=MESSAGE_TIMEOUT)
        watchdog.attach(store)
        yield Group(rank, size, channel, watchdog), device
    dist.destroy_process_group(channel)


def connect(rank: int, size: int, backend: str) -> dist.Store:
    """Make torch's default group, which lasts as long as the process."""
    if dist.is_torchelastic_launched():  # a killed torchrun would leave its workers running
        exit_with_parent(os.getppid())
    try:
        shared = next(dist.rendezvous("env://", timeout=JOIN_TIMEOUT))[0]
    except dist.DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunError(f"could not meet the other processes at {address}: {error}") from None
    store = fresh_store(shared, rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=MESSAGE_TIMEOUT)
    atexit.register(disconnect)
    return store


def disconnect() -> None:
    if is_connected():
        dist.destroy_process_group()


def fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """The store under a prefix that the main process makes up, and hands to each that takes a ticket.

    torchrun keeps its store when it restarts the workers, so they would find the addresses of the dead. Its
    count of restarts will not serve as a prefix, since that differs between machines.
    """
    if rank:
        name = store.get(f"labrig/ticket/{store.add('labrig/tickets', 1)}").decode()
        store.add(f"{name}/arrived", 1)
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
    return dist.PrefixStore(name, store)
