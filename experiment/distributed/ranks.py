"""Which process this is. The launcher's variables say so before any group is joined."""

import os
import sys

from concern.share import Share


def is_launched() -> bool:
    """Whether this process is one of a group, as under torchrun."""
    return is_connected() or {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def is_connected() -> bool:
    dist = sys.modules.get("torch.distributed")  # a program that has not imported torch has joined no group
    return dist is not None and dist.is_available() and dist.is_initialized()


def current_rank() -> Share:
    """This process's rank and the size of its group."""
    if is_connected():
        import torch.distributed as dist

        return Share(dist.get_rank(), dist.get_world_size())
    if is_launched():
        return Share(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Share()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", current_rank().rank)) if is_launched() else 0
