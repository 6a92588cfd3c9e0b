"""Reading a sharded checkpoint's tensors, without running any code that it names."""

import copy
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from concern.errors import RunError
from concern.files import shown
from concern.shards import UnreadTensor
from concern.state_dicts import InvalidCheckpoint, verify

SHARD_MARK = "labrig.shards"  # in the index, `(SHARD_MARK, key)` stands for a tensor
# All that a `.metadata` file may name. Each only holds values.
METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def with_unread_tensors(index: dict[str, Any], folder: Path, checks: bool) -> dict[str, Any]:
    """The checkpoint of this index. With `checks`, all its shards are verified first."""
    try:
        shards = StoredShards(folder / PurePosixPath(index["shards"]).name)
        if checks:
            shards.verify()
        return replace_leaves(index, lambda value, _: shards.tensor(value[1]) if is_mark(value) else value)
    except PermissionError as error:
        raise RunError(f"cannot read {shown(Path(error.filename))}: {error.strerror}") from None
    except Exception as error:  # damage can show as almost any error
        problem = f"{Path(error.filename).name} is missing" if isinstance(error, FileNotFoundError) else None
        raise InvalidCheckpoint(
            f"{shown(folder)} is not whole: {problem or 'one of its shards is truncated or damaged'}"
        ) from None


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return super().find_class(module, name)


@dataclass
class StoredShards:
    folder: Path

    @cached_property
    def metadata(self) -> Any:
        with (self.folder / ".metadata").open("rb") as file:
            metadata = MetadataUnpickler(file).load()
        for place in metadata.storage_data.values():
            if Path(place.relative_path).name != place.relative_path or place.transform_descriptors:
                raise pickle.UnpicklingError("a shard lies elsewhere, or needs code to read it")
        return metadata

    def tensor(self, key: str) -> "StoredTensor":
        stored = self.metadata.state_dict_metadata[key]
        return StoredTensor(self, key, stored.size, stored.properties.dtype)

    def verify(self) -> None:
        """Each piece is an archive as torch.save writes it, with its checksums."""
        for place in self.metadata.storage_data.values():
            with (self.folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                verify(io.BytesIO(file.read(place.length)))

    def read(self, key: str, target: Tensor) -> None:
        """As `dcp.load` does, which would unpickle the metadata and wait for the other processes."""
        reader, planner = dcp.FileSystemReader(self.folder), dcp.DefaultLoadPlanner(flatten_state_dict=False)
        reader.set_up_storage_reader(self.metadata, True)
        planner.set_up_planner({key: target}, self.metadata)
        try:
            reader.read_data(planner.create_local_plan(), planner).wait()  # with torch's safe loader
        except FileNotFoundError:
            raise RunError(f"{shown(self.folder.parent)} was replaced while it was read; try again") from None


@dataclass(eq=False, repr=False)
class StoredTensor(UnreadTensor):
    shards: StoredShards
    key: str
    shape: torch.Size
    dtype: torch.dtype

    def read_into(self, target: Tensor) -> Tensor:
        self.shards.read(self.key, target)
        return target


def is_mark(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == SHARD_MARK


def replace_leaves(value: Any, change: Callable[[Any, str], Any], key: str = "") -> Any:
    """`change` gets each value and its dotted path."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        changed = copy.copy(value)  # with any `_metadata`
        changed.update(
            {name: replace_leaves(item, change, f"{prefix}{name}") for name, item in value.items()}
        )
        return changed
    if type(value) in (list, tuple) and not is_mark(value):
        return type(value)(
            replace_leaves(item, change, f"{prefix}{place}") for place, item in enumerate(value)
        )
    return change(value, key)
