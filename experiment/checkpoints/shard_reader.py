"""Reading a sharded checkpoint's tensors, without running any code that it names."""

import errno
import io
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from concern.errors import InputError, RunError
from concern.files import display_path
from concern.nested import KeyPath, map_leaves
from concern.shards import UnreadTensor
from concern.state_dicts import InvalidCheckpoint, has_valid_checksums, is_system_error
from experiment.checkpoints.shard_metadata import (
    METADATA_FILE,
    Chunk,
    DamagedMetadata,
    TensorRecord,
    UnknownMetadata,
    read_metadata,
)

SHARD_MARK = "labrig.shards"  # In the index, `(SHARD_MARK, key)` replaces each sharded tensor.


def with_unread_tensors(index: dict[str, Any], folder: Path, checks: bool) -> dict[str, Any]:
    """Return a sharded checkpoint as a dict in which each sharded tensor is a lazily read `StoredTensor`.

    Raise InvalidCheckpoint if a part is missing or damaged.

    Args:
        index: The content of the checkpoint's index file, which has the marker `(SHARD_MARK, key)` wherever a
            sharded tensor belongs.
        checks: Whether to verify the shards' checksums.
    """
    shard_folder = folder / PurePosixPath(index["shards"]).name
    damage = InvalidCheckpoint(
        f"{display_path(folder)} is not whole: one of its shards is truncated or damaged"
    )
    try:
        records = read_metadata(shard_folder, index["metadata_checksum"])
        chunks = [chunk for record in records.values() for chunk in record.chunks.values()]
        if checks and not all(has_valid_checksums(read_chunk(shard_folder, chunk)) for chunk in chunks):
            raise damage
    except FileNotFoundError as error:
        missing_name = Path(error.filename).name
        raise InvalidCheckpoint(f"{display_path(folder)} is not whole: {missing_name} is missing") from None
    except (DamagedMetadata, OSError) as error:
        if isinstance(error, OSError) and is_system_error(error):
            raise RunError(
                f"cannot read {display_path(Path(error.filename or folder))}: {error.strerror}"
            ) from None
        raise damage from None
    except UnknownMetadata as error:
        # An InvalidCheckpoint would make a resume skip this checkpoint and fall back to an older one.
        raise InputError(
            f"this labrig does not know the way in which torch wrote `{METADATA_FILE}` of "
            f"{display_path(folder)}: "
            f"{error}. Upgrade labrig, or install the torch that the run's run.json names"
        ) from None

    def replace_mark(_path: KeyPath, value: Any) -> Any:
        if not is_mark(value):
            return value
        _, key = value
        if key not in records:
            raise damage
        return StoredTensor(shard_folder, key, records[key])

    return map_leaves(index, replace_mark, is_leaf=is_mark)


def read_chunk(shard_folder: Path, chunk: Chunk) -> io.BytesIO:
    """Return the bytes of a chunk, which are an archive as torch.save writes it."""
    with (shard_folder / chunk.file_name).open("rb") as file:
        file.seek(chunk.start_byte)
        return io.BytesIO(file.read(chunk.byte_count))


@dataclass(eq=False, repr=False)
class StoredTensor(UnreadTensor):
    """A tensor in a folder of shards. It is read lazily, so that each rank reads only the part it needs."""

    shard_folder: Path
    key: str
    record: TensorRecord

    def __post_init__(self) -> None:
        """Take the tensor's shape and dtype from `record`, its entry in the sharded checkpoint's metadata."""
        self.shape, self.dtype = self.record.shape, self.record.dtype

    def read_into(self, target: Tensor) -> Tensor:
        """Fill `target` with the stored values, and return it. For a DTensor, read only this rank's shard.

        `dcp.load` is not used, since it would unpickle the metadata and wait for the other processes.
        """
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner({self.key: target}, self.torch_metadata())
        for request in planner.create_local_plan().items:
            assert request.storage_index.offset is not None
            values = self.load_chunk(self.record.chunks[request.storage_index.offset])
            for dimension, start in enumerate(request.storage_offsets):
                values = values.narrow(dimension, start, request.lengths[dimension])
            destination = planner.resolve_tensor(request).detach()
            planner.commit_tensor(request, destination.copy_(values))
        return target

    def torch_metadata(self) -> Metadata:
        """Return this tensor's record in the form from which torch's planner works out what to read."""
        chunks = [ChunkStorageMetadata(chunk.offsets, chunk.sizes) for chunk in self.record.chunks.values()]
        return Metadata({self.key: TensorStorageMetadata(TensorProperties(self.dtype), self.shape, chunks)})

    def load_chunk(self, chunk: Chunk) -> Tensor:
        """Return the values of one chunk, read with torch's safe loader."""
        try:
            return torch.load(read_chunk(self.shard_folder, chunk), map_location="cpu", weights_only=True)
        except OSError as error:
            checkpoint = display_path(self.shard_folder.parent)
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise RunError(f"cannot read {checkpoint}: {error.strerror}") from None
            raise RunError(f"{checkpoint} was replaced while it was read; try again") from None


def is_mark(value: Any) -> bool:
    """Return whether a value of the index is `(SHARD_MARK, key)`, the marker of a sharded tensor."""
    return type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == SHARD_MARK
