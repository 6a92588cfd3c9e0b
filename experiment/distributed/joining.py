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
from experiment.distributed.group import Group, is_connected, own_place
from experiment.distributed.watch import Watch

JOINING = timedelta(minutes=10)
# A death shows at once, so this ends only a hang. The others wait while the first builds, scores or saves.
PATIENCE = timedelta(hours=2)


@contextmanager
def joined(device: torch.device, own_device: bool) -> Iterator[Group]:
    """`own_device` says that no other process shares it, as NCCL demands."""
    rank, size = own_place()
    if size == 1:
        yield Group()
        return
    watch = Watch(rank, size)
    with watch.running():
        if is_connected():
            store = fresh_part(dist.distributed_c10d._get_default_store(), rank, size)
        else:
            store = connect(rank, size, device, own_device)
        channel = dist.new_group(backend="gloo", timeout=PATIENCE)
        watch.attach(store)
        yield Group(rank, size, channel, watch)
    dist.destroy_process_group(channel)


def connect(rank: int, size: int, device: torch.device, own_device: bool) -> dist.Store:
    """Make torch's default group, which lasts as long as the process."""
    if dist.is_torchelastic_launched():  # a killed torchrun would leave its workers running
        exit_with_parent(os.getppid())
    try:
        shared = next(dist.rendezvous("env://", timeout=JOINING))[0]
    except dist.DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunError(f"could not meet the other processes at {address}: {error}") from None
    store = fresh_part(shared, rank, size)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and own_device else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    atexit.register(lambda: is_connected() and dist.destroy_process_group())
    return store


def fresh_part(store: dist.Store, rank: int, size: int) -> dist.Store:
    """The store under a prefix that the first process makes up, and hands to each that takes a ticket.

    torchrun keeps its store when it restarts the workers, so they would find the addresses of the dead. Its
    count of restarts will not serve as a prefix, since that differs between machines.
    """
    if rank:
        name = store.get(f"labrig/ticket/{store.add('labrig/tickets', 1)}").decode()
        store.add(f"{name}/arrived", 1)
        return dist.PrefixStore(name, store)
    name, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + JOINING.total_seconds()
    while (arrived := store.add(f"{name}/arrived", 0) + 1) < size:
        if time.monotonic() > deadline:
            raise RunError(f"only {arrived} of {size} processes have joined after {JOINING}")
        tickets = store.add("labrig/tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"labrig/ticket/{ticket}", name)
        answered = tickets
        time.sleep(0.01)
    return dist.PrefixStore(name, store)
