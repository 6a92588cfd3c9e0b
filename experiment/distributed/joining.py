"""Joining the group of processes that a launcher has started, for the duration of a command."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
import torch.distributed as dist

from experiment.distributed.devices import choose_device, device_of_process
from experiment.distributed.group import MESSAGE_TIMEOUT, Group
from experiment.distributed.hangs import HangDetector, Heartbeat
from experiment.distributed.ranks import (
    REQUIRED_VARIABLES,
    current_rank,
    is_connected,
    require_one_launcher,
    reserving_rank,
)
from experiment.distributed.rendezvous import connect, prefixed_store, require_distributed
from experiment.distributed.watchdog import Watchdog

log = logging.getLogger("labrig")


@contextmanager
def join_group(device_name: str, hang_timeout: float | None = None) -> Iterator[tuple[Group, torch.device]]:
    """Join the other processes, if there are any, and yield the group and this process's device.

    Within the block, a failure in any process ends all of them.

    Args:
        hang_timeout: The seconds without progress after which the run is ended.
    """
    if not is_connected():
        require_one_launcher()
    named_device = choose_device(device_name)
    device = device_of_process(named_device)
    rank, size = current_rank()
    heartbeat = Heartbeat()
    if size == 1:
        warn_of_missing_variables()
        watchdog = Watchdog(rank, size, store=None)
        detector = HangDetector(watchdog, heartbeat, hang_timeout)
        with detector.running() if hang_timeout else nullcontext():
            yield Group(watchdog=watchdog, heartbeat=heartbeat, hang_detector=detector), device
        return
    require_distributed()
    protect_forks()
    if is_connected():
        # torch 2.6 has no public way to reach the store of a group that the user's script made.
        store = prefixed_store(dist.distributed_c10d._get_default_store(), rank, size)
    else:
        # NCCL demands a different GPU for each process.
        has_own_gpu = named_device.type == "cuda" and named_device.index is None
        store = connect(rank, size, "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
    channel = dist.new_group(backend="gloo", timeout=MESSAGE_TIMEOUT)
    watchdog = Watchdog(rank, size, store)
    heartbeat.beat()
    detector = HangDetector(watchdog, heartbeat, hang_timeout)
    with reserving_rank(), watchdog.running(), detector.running():
        yield Group(rank, size, channel, watchdog, heartbeat, detector), device
    dist.destroy_process_group(channel)


@cache
def protect_forks() -> None:
    """Keep the garbage collector of a forked process away from the objects that the process inherited.

    A forked data worker would crash if it garbage-collected the process group of an earlier run, because the
    group's threads do not exist in the worker. So the child calls `gc.freeze`. The collector is off during
    the fork, since other libraries' fork handlers run in the child before this one.
    """
    was_enabled: list[bool] = []  # There is one entry for each fork that is under way.

    def pause_collector() -> None:
        """Before a fork, turn the garbage collector off, and remember whether it was on."""
        was_enabled.append(gc.isenabled())
        gc.disable()

    def resume_collector() -> None:
        """After a fork, turn the garbage collector on again if it was on before the fork."""
        if was_enabled.pop():
            gc.enable()

    def freeze_and_resume_collector() -> None:
        """In a forked child, exempt all inherited objects from garbage collection, and resume collecting."""
        gc.freeze()
        resume_collector()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=pause_collector,
            after_in_parent=resume_collector,
            after_in_child=freeze_and_resume_collector,
        )


def warn_of_missing_variables() -> None:
    """Warn if WORLD_SIZE asks for several processes, but another of a launcher's variables is missing."""
    missing = [name for name in REQUIRED_VARIABLES if name not in os.environ]
    if missing and os.environ.get("WORLD_SIZE", "1") != "1":
        log.warning(f"WORLD_SIZE is set, but without {' and '.join(missing)} this process runs alone")
