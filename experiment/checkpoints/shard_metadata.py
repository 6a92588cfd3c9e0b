"""Reading the `.metadata` file, in which torch.distributed.checkpoint lists a sharded checkpoint's tensors.

The file is a pickle of torch's records, some of them of private classes. It is read with placeholders, so
nothing that it names is imported or called, and it does not matter which of those classes the installed torch
has. Only the fields of the records are relied on.
"""

import io
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from experiment.checkpoints.placeholders import PlaceholderUnpickler

METADATA_FILE = ".metadata"


class DamagedMetadata(Exception):
    """The file is not as it was written."""


class UnknownMetadata(Exception):
    """The file seems undamaged, but torch has written it in a format that labrig does not know."""


class Chunk(NamedTuple):
    """A rectangular part of a tensor, which one process wrote with torch.save into a range of its file."""

    offsets: torch.Size  # This is the chunk's first index in each dimension of the whole tensor.
    sizes: torch.Size
    file_name: str
    start_byte: int
    byte_count: int


class TensorRecord(NamedTuple):
    """The shape, dtype and chunks of one sharded tensor. The chunks are keyed by their offsets."""

    shape: torch.Size
    dtype: torch.dtype
    chunks: dict[torch.Size, Chunk]


def metadata_checksum(folder: Path) -> int:
    """Return the checksum of the metadata in a folder of shards. torch does not write one."""
    return zlib.crc32((folder / METADATA_FILE).read_bytes())


def read_metadata(folder: Path, saved_checksum: int | None) -> dict[str, TensorRecord]:
    """Return the record of each tensor in a folder of shards, by its key.

    Raise DamagedMetadata if the file does not have the saved checksum. If `saved_checksum` is None, as in
    older checkpoints, the file counts as damaged only if it is not a pickle of torch's `Metadata`. Any other
    problem raises UnknownMetadata.
    """
    content = (folder / METADATA_FILE).read_bytes()
    if saved_checksum not in (None, zlib.crc32(content)):
        raise DamagedMetadata
    try:
        fields = PlaceholderUnpickler(io.BytesIO(content)).load().state
        tensors, storage = fields["state_dict_metadata"], fields["storage_data"]
    except Exception as error:  # Damage can show as almost any error.
        if saved_checksum is None:
            raise DamagedMetadata from None
        raise UnknownMetadata(repr(error)) from None
    try:
        return to_records(tensors, storage)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise UnknownMetadata(repr(error)) from None


def to_records(tensors: dict[str, Any], storage: dict[Any, Any]) -> dict[str, TensorRecord]:
    """Return a record for each tensor, made from the placeholders of two fields of torch's `Metadata`.

    Args:
        tensors: The field `state_dict_metadata`, with each tensor's shape, dtype and chunks.
        storage: The field `storage_data`, with each chunk's file and its range of bytes there.
    """
    file_ranges = {
        (index.state["fqn"], to_size(index.state["offset"])): to_file_range(location.state)
        for index, location in storage.items()
    }
    records = {}
    for key, tensor in tensors.items():
        chunks = {}
        for chunk in tensor.state["chunks"]:
            offsets = to_size(chunk.state["offsets"])
            chunks[offsets] = Chunk(offsets, to_size(chunk.state["sizes"]), *file_ranges[key, offsets])
        dtype = to_dtype(tensor.state["properties"].state[0])
        records[key] = TensorRecord(to_size(tensor.state["size"]), dtype, chunks)
    return records


def to_file_range(fields: dict[str, Any]) -> tuple[str, int, int]:
    """Return the file's name, the first byte and the number of bytes that torch recorded for a chunk."""
    file_name = fields["relative_path"]
    if Path(file_name).name != file_name:
        raise ValueError("a shard lies outside its folder")
    if fields.get("transform_descriptors"):  # torch records these only for a shard that it has encoded.
        raise ValueError("a shard is compressed or encrypted")
    return file_name, int(fields["offset"]), int(fields["length"])


def to_size(placeholder: Any) -> torch.Size:
    """Return the `torch.Size` that was unpickled as this placeholder."""
    return torch.Size(*placeholder.arguments)


def to_dtype(placeholder_class: Any) -> torch.dtype:
    """Return the dtype that was unpickled as this placeholder class, which has the dtype's name."""
    dtype = vars(torch).get(placeholder_class.__name__)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {placeholder_class.__name__}")
    return dtype
