"""Arranging the processes in a device mesh. Each row of the mesh holds one copy of the model."""

import os
import socket

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from concern.errors import InputError
from experiment.distributed.group import Group
from experiment.sharding.settings import Sharding


def make_mesh(settings: Sharding, group: Group, device: torch.device) -> DeviceMesh:
    """Return the device mesh for FSDP: 1-D for full sharding, or (copies, shards) for hybrid sharding.

    Hybrid sharding with a single copy of the model gets a 1-D mesh too.
    """
    width = group.size
    if settings.strategy == "hybrid":
        width = settings.group_size or processes_per_machine(group)
    if group.size % width:
        raise InputError(
            f"`sharding.group_size` is {width}, which does not divide the {group.size} processes; "
            "give a number that does"
        )
    if width == group.size:
        return init_device_mesh(device.type, (width,))
    return init_device_mesh(device.type, (group.size // width, width), mesh_dim_names=("copy", "shard"))


def processes_per_machine(group: Group) -> int:
    """Return the number of processes on each machine. Every process must call this.

    InputError is raised unless all machines have the same number of processes, with consecutive ranks.
    """
    hosts = group.all_gather(socket.gethostname())
    sizes = group.all_gather(int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(hosts[group.rank]))))
    if len(set(sizes)) > 1:
        raise InputError(
            f"`sharding: hybrid` needs as many processes on each machine, but they have from {min(sizes)} to "
            f"{max(sizes)}; start the same number on each, or set `group_size`"
        )
    if any(host != hosts[rank - rank % sizes[0]] for rank, host in enumerate(hosts)):
        raise InputError(
            "`sharding: hybrid` needs each machine's processes to have consecutive ranks; "
            "under SLURM, add --distribution=block"
        )
    return sizes[0]
