"""Which process this is. The launcher's variables say so before any group is joined."""

import os
import sys

from concern.share import Share
from experiment.distributed.slurm import slurm_variables

NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def launcher_variables() -> dict[str, str]:
    """Those of torchrun and its like, or else srun's under the same names. Empty for a process alone."""
    if all(name in os.environ for name in NEEDED):
        return {name: os.environ[name] for name in (*NEEDED, "LOCAL_RANK") if name in os.environ}
    return slurm_variables()


def is_launched() -> bool:
    """Whether this process is one of a group, as under torchrun."""
    return is_connected() or bool(launcher_variables())


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_connected() -> bool:
    dist = sys.modules.get("torch.distributed")  # a program that has not imported torch has joined no group
    return dist is not None and dist.is_available() and dist.is_initialized()


def current_rank() -> Share:
    """This process's rank and the size of its group."""
    if is_connected():
        import torch.distributed as dist

        return Share(dist.get_rank(), dist.get_world_size())
    if variables := launcher_variables():
        return Share(int(variables["RANK"]), int(variables["WORLD_SIZE"]))
    return Share()


def given_local_rank() -> int | None:
    """This process's number on its machine, if anything says so."""
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if name in os.environ:
            return int(os.environ[name])
    in_step = slurm_variables()
    return int(in_step["LOCAL_RANK"]) if in_step.get("RANK") == str(current_rank().rank) else None


def local_rank() -> int:
    if not is_launched():
        return 0
    given = given_local_rank()
    return current_rank().rank if given is None else given
