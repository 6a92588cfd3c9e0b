"""Writing a sharded checkpoint through torch.distributed.checkpoint."""

import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from concern.errors import RunError
from concern.files import sync_folder
from concern.shards import is_sharded
from experiment.checkpoints.file import SHARDED_FORMAT, could_not_write, write_checkpoint
from experiment.checkpoints.folders import commit_folder, remove_checkpoint, staging_place
from experiment.checkpoints.stored import SHARD_MARK, replace_leaves
from experiment.distributed.group import MESSAGE_TIMEOUT, Group
from experiment.run.folder import INDEX


class ShardWriter:
    """Every process writes its own shards. The main one then writes the rest, and names the folder."""

    def __init__(self, group: Group) -> None:
        # A group of its own, since this runs in a thread beside the training.
        self.group = Group(group.rank, group.size, dist.new_group(backend="gloo", timeout=MESSAGE_TIMEOUT))

    def __call__(self, state: dict[str, Any], path: Path) -> None:
        tensors: dict[str, Tensor] = {}

        def set_aside(value: Any, key: str) -> Any:
            if not is_sharded(value):
                return value
            while key in tensors:
                key += "'"
            tensors[key] = value
            return (SHARD_MARK, key)

        index, staged = replace_leaves(state, set_aside), staging_place(path)
        try:
            shards = staged / self.group.run_on_main(lambda: start_folder(staged))
            writer = PlainWriter(shards, per_thread_copy_ahead=0)  # the tensors are on the CPU already
            dcp.save(tensors, storage_writer=writer, process_group=self.group.channel)
            if self.group.is_main:
                sync_folder(shards)
                write_checkpoint(index | {"format": SHARDED_FORMAT, "shards": shards.name}, staged / INDEX)
                commit_folder(staged, path)
        except (OSError, RunError, dcp.CheckpointException) as error:
            if self.group.is_main:
                remove_checkpoint(staged)
            cause = next(iter(error.failures.values()))[0] if hasattr(error, "failures") else error
            raise could_not_write(path, cause) from None

    def close(self) -> None:
        dist.destroy_process_group(self.group.channel)


class PlainWriter(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would record the folder's path, but a run's files do not say where it is."""


def start_folder(staged: Path) -> str:
    """Returns a name for the shards that no other save has, so that two saves can never be mixed."""
    remove_checkpoint(staged)
    name = f"shards_{uuid.uuid4().hex[:12]}"
    (staged / name).mkdir(parents=True)
    return name
