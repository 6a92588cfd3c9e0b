"""Joining the processes, and choosing how the model is spread over them, built and loaded."""

import logging
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.errors import InputError
from concern.files import shown
from concern.shards import is_sharded
from experiment.checkpoints.file import read_checkpoint
from experiment.config import ExperimentConfig
from experiment.distributed.group import Group
from experiment.distributed.joining import join_group
from experiment.distributed.parallelism import Parallelism, Replicas
from experiment.distributed.ranks import is_under_torchrun
from experiment.distributed.slurm import OPT_OUT, slurm_variables
from experiment.run.differences import differences
from experiment.sharding.settings import in_long_form

log = logging.getLogger("labrig")

SHARDING_TORCH = "2.13"  # the first whose FSDP sums the gradients of parameters that a process did not use
SHARED_DISK = "A sharded run needs its folder and its weights on a disk that all machines share"


@contextmanager
def joining(config: ExperimentConfig) -> Iterator[tuple[Group, torch.device]]:
    timeout = config.settings.hang_timeout
    with join_group(config.settings.device, timeout.seconds if timeout else None) as (group, device):
        if group.size > 1 and slurm_variables() and not is_under_torchrun():
            require_one_experiment(config, group)
        yield group, device


def require_one_experiment(config: ExperimentConfig, group: Group) -> None:
    """srun can also be a way to start unrelated runs, such as one for each seed."""
    first, *others = group.all_gather(config.yaml())
    if changes := [line for other in others for line in differences(first, other)]:
        raise InputError(
            f"the tasks of one srun train one model together, but their experiments differ ({changes[0]}); "
            f"to give each task a run of its own, set {OPT_OUT}=1"
        )


def will_shard(config: ExperimentConfig, group: Group) -> bool:
    return group.size > 1 and config.settings.train.sharding is not None


def paging_for(config: ExperimentConfig, group: Group) -> AbstractContextManager[Any] | None:
    """What a model that will be sharded is built inside."""
    if not will_shard(config, group):
        return None
    require_sharding()
    from experiment.sharding.paging import Paging

    return Paging()


def require_sharding() -> None:
    if torch.__version__ < SHARDING_TORCH:
        raise InputError(f"sharding needs torch {SHARDING_TORCH} or later, and this is {torch.__version__}")
    if sys.platform == "win32":
        raise InputError("sharding does not run on Windows; use Linux or WSL, or leave `train.sharding` out")


def choose_parallelism(
    config: ExperimentConfig, model: nn.Module, group: Group, device: torch.device
) -> Parallelism:
    if shards := sharding_for(config, model, group, device):
        if config.settings.train.cuda_graph:
            raise InputError("`cuda_graph` cannot capture the messages of a sharded model; leave it out")
        return shards
    if group.size > 1:
        return Replicas(group, config.settings.train.sync_batch_norm)
    if config.settings.train.sharding:
        log.info("with one process, the model is not sharded")
    return Parallelism(group)


def sharding_for(
    config: ExperimentConfig, model: nn.Module, group: Group, device: torch.device
) -> Parallelism | None:
    """If the file asks for it, or the model's own code has called `fully_shard`."""
    if not (will_shard(config, group) or any(map(is_sharded, model.parameters()))):
        return None
    require_sharding()
    from experiment.sharding.parallelism import Shards

    if config.settings.channels_last:
        log.warning("`channels_last` does nothing here, since sharded weights are contiguous")
    settings = in_long_form(config.construction.build(config.settings.train.sharding))
    sync_batch_norm = config.settings.train.sync_batch_norm
    return Shards(group, sync_batch_norm, settings, device, config.settings.precision)


def read_in_all(
    path: Path,
    config: ExperimentConfig,
    group: Group,
    needed: Callable[[Any], Any] = lambda checkpoint: checkpoint,
) -> dict[str, Any]:
    """The main process reads a checkpoint and sends what is `needed`, unless no process may hold it whole."""
    if not will_shard(config, group):
        return group.run_on_main(lambda: needed(read_checkpoint(path)))
    group.run_on_main(lambda: bool(read_checkpoint(path, lazily=True, checks=True)))
    return needed(map_checkpoint(path))


def map_checkpoint(path: Path) -> dict[str, Any]:
    """One that the main process has verified. Each process then reads only its own part of each tensor."""
    if not path.exists():
        raise InputError(f"this process cannot see {shown(path)}. {SHARED_DISK}")
    return read_checkpoint(path, lazily=True)


def require_shared_folder(folder: Path, group: Group) -> None:
    """Found out now, and not at the first save. Listing a folder gets past a network disk's cached misses."""
    probe = folder / group.run_on_main(lambda: f".probe_{uuid.uuid4().hex}")
    group.run_on_main(probe.touch)
    sees = group.all_gather(folder.is_dir() and probe in folder.iterdir())
    group.run_on_main(probe.unlink)
    if not all(sees):
        raise InputError(f"process {sees.index(False)} cannot see {shown(folder)}. {SHARED_DISK}")
