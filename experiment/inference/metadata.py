"""Reading the metadata of an ONNX or a safetensors file, without loading its weights or any library."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path

# The numbers of the fields in onnx.proto: ModelProto's `metadata_props`, and the `key` and `value` of each.
METADATA_FIELD = 14
KEY_FIELD = 1
VALUE_FIELD = 2
# Protobuf's wire types.
VARINT = 0
LENGTH_DELIMITED = 2
FIXED_LENGTHS = {1: 8, 5: 4}

MAX_HEADER_BYTES = 100_000_000  # This is safetensors' own limit, in bytes.


def read_onnx_metadata(path: Path) -> dict[str, str]:
    """Return the metadata entries of an ONNX file, or raise ValueError if the file is not well formed.

    The protobuf is parsed by hand. ONNX Runtime gives the metadata only after it has created a session, but
    the metadata decides how many threads that session gets. The `onnx` library is not part of the minimal
    install.
    """
    entries = {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for number, span in protobuf_fields(content, slice(0, len(content))):
            if number == METADATA_FIELD:
                texts = {field: content[place].decode() for field, place in protobuf_fields(content, span)}
                entries[texts.get(KEY_FIELD, "")] = texts.get(VALUE_FIELD, "")
    return entries


def protobuf_fields(content: mmap.mmap, message: slice) -> Iterator[tuple[int, slice]]:
    """Yield `(field number, byte range)` for each string or nested message in a protobuf message.

    `message` is the message's byte range in `content`. Numeric fields are skipped.
    """
    position = message.start
    while position < message.stop:
        tag, position = read_varint(content, position)
        wire_type = tag & 7  # The low three bits are the wire type, and the rest are the field number.
        if wire_type == VARINT:
            _, position = read_varint(content, position)
        elif wire_type in FIXED_LENGTHS:
            position += FIXED_LENGTHS[wire_type]
        elif wire_type == LENGTH_DELIMITED:
            length, start = read_varint(content, position)
            position = start + length
            if position > message.stop:
                raise ValueError("it is cut short")
            yield tag >> 3, slice(start, position)
        else:
            raise ValueError("it is no protobuf message")


def read_varint(content: mmap.mmap, position: int) -> tuple[int, int]:
    """Return the variable-length protobuf integer that starts at `position`, and the position after it.

    Each of its up to ten bytes carries seven bits, lowest first. The top bit is set if another byte follows.
    """
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is cut short")


def read_safetensors_metadata(path: Path) -> dict[str, str]:
    """Return the metadata entries of a safetensors file, or raise ValueError if its header is malformed."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError("its header is too large")
        header = json.loads(file.read(length))
    entries = (header.get("__metadata__") or {}) if isinstance(header, dict) else None
    if not (isinstance(entries, dict) and all(isinstance(text, str) for text in entries.values())):
        raise ValueError("its header is not that of safetensors")
    return entries
