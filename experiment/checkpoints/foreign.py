"""Finding the weights in another program's checkpoint, such as Lightning's.

Such a file may hold objects of any class, which torch's safe loader refuses. Its pickle is then read with a
placeholder for every name in it, torch's own included, so that nothing is imported or called. The tensors
that are wanted are made here from the archive's bytes.
"""

import io
import logging
import pickle
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from concern.files import shown
from concern.state_dicts import InvalidCheckpoint

log = logging.getLogger("labrig")

WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net")
STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


def inner_weights(state: Any, path: Path, is_tensor: Callable[[Any], bool]) -> dict[str, Any] | None:
    """The state dict under one of the usual keys. It may also hold a module's extra state."""
    if not isinstance(state, dict):
        return None
    holders = [
        key for key, one in state.items() if isinstance(one, dict) and any(map(is_tensor, one.values()))
    ]
    key = next((key for key in WEIGHT_KEYS if key in holders), None)
    if key is None:
        return None
    if others := ", ".join(f"`{other}`" for other in holders if other != key):
        log.info(f"{shown(path)}: the weights are those under `{key}`, and not the tensors under {others}")
    return {str(name): value for name, value in state[key].items()}


class Skipped(dict[Any, Any]):
    """Stands for any object. It keeps only its arguments, and its items if it was a kind of dict."""

    arguments: tuple[Any, ...] = ()
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Skipped":
        skipped = super().__new__(cls)
        skipped.arguments = arguments
        return skipped

    def ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __init__ = __setstate__ = append = extend = add = ignore

    def __call__(self, *arguments: Any) -> "Skipped":
        return Skipped()


class Storage(NamedTuple):
    kind: str
    key: str


class SkippingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # how pickle names a class inside another, which must come out as a class
            return lambda *arguments: type("Nested", (Skipped,), {})
        return type(name, (Skipped,), {})

    def persistent_load(self, reference: Any) -> Storage:
        return Storage(reference[1].__name__, reference[2])


class Archive:
    """A file from torch.save: `data.pkl`, and the bytes of each storage under `data/`."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self.folder = file.namelist()[0].partition("/")[0]
        self.storages: dict[str, Tensor] = {}  # so that tied weights stay one tensor
        if f"{self.folder}/byteorder" in file.namelist() and self.read("byteorder") != sys.byteorder.encode():
            raise ValueError("the bytes are in another order")

    def read(self, name: str) -> bytes:
        return self.file.read(f"{self.folder}/{name}")

    def tensor(self, described: Skipped) -> Tensor:
        storage, offset, size, stride, _, _, *more = described.arguments
        if type(described).__name__.endswith("v3"):  # the newer dtypes have no storage class
            dtype = vars(torch)[more.pop(0).__name__]
        else:
            dtype = STORAGE_TYPES[storage.kind]
        if storage.key not in self.storages:
            content = bytearray(self.read(f"data/{storage.key}"))
            raw = torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0)
            self.storages[storage.key] = raw.view(dtype) if content else raw.to(dtype)
        tensor = self.storages[storage.key].as_strided(size, stride, offset)
        flags = (more[0] if more else None) or {}
        tensor = tensor.conj() if flags.get("conj") else tensor
        return -tensor if flags.get("neg") else tensor


def plain_tensor(value: Any) -> Skipped | None:
    """What describes a dense tensor, or the data of a parameter."""
    kind = type(value).__name__
    if kind in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return plain_tensor(value.arguments[0])
    return value if kind in ("_rebuild_tensor_v2", "_rebuild_tensor_v3") else None


def weights_among_objects(path: Path) -> dict[str, Tensor] | None:
    """None if the file has no state dict under one of the usual keys."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as file:
            archive = Archive(file)
            state = SkippingUnpickler(io.BytesIO(archive.read("data.pkl")), errors="replace").load()
            if isinstance(state, dict) and {"format", "labrig"} <= state.keys():
                return None  # labrig writes no objects, so this must not pass for a sound checkpoint
            weights = inner_weights(state, path, lambda value: plain_tensor(value) is not None) or {}
            tensors = {
                name: archive.tensor(described)
                for name, value in weights.items()
                if (described := plain_tensor(value)) is not None
            }
    except Exception:  # damage can show as almost any error
        raise InvalidCheckpoint(f"{shown(path)} is truncated, damaged or not a checkpoint") from None
    if tensors:
        log.info(f"{shown(path)} also holds Python objects, which are skipped and not loaded")
    if others := [name for name in weights if name not in tensors]:
        log.warning(
            f"{shown(path)}: these are skipped too, as they are no plain tensors: {', '.join(others)}"
        )
    return tensors or None
