"""Finding the weights in another program's checkpoint, such as Lightning's.

Such a file may hold objects of any class, which torch's safe loader refuses. Its pickle is then read with a
placeholder for every name in it, torch's included, so that nothing is imported or called. The weights are
then rebuilt here from the raw bytes in the file's zip archive.
"""

import io
import logging
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from concern.errors import InputError
from concern.files import display_path
from concern.state_dicts import InvalidCheckpoint
from concern.tensors import is_identical
from experiment.checkpoints.placeholders import Placeholder, PlaceholderUnpickler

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


def find_inner_weights(
    content: Any, path: Path, to_tensor: Callable[[Any], Any] = lambda value: value
) -> dict[str, Any] | None:
    """Return the state dict nested in another program's checkpoint, or None if no key of WEIGHT_KEYS has one.

    The state dict may also hold a module's extra state. Raise InputError if two of those keys hold different
    weights, since the file does not say which to use.

    Args:
        content: What was loaded from the file at `path`, such as `{"epoch": 3, "state_dict": {...}}`.
        to_tensor: Converts the placeholder of a tensor to the tensor, and returns any other value unchanged.
    """
    if not isinstance(content, dict):
        return None
    keys_with_tensors = [
        key
        for key, value in content.items()
        if isinstance(value, dict) and any(map(is_tensor, value.values()))
    ]
    state_dicts = {
        key: {str(name): to_tensor(value) for name, value in content[key].items()}
        for key in WEIGHT_KEYS
        if key in keys_with_tensors
    }
    if not state_dicts:
        return None
    chosen_key, *other_keys = state_dicts
    for key in other_keys:
        if not has_same_tensors(state_dicts[chosen_key], state_dicts[key]):
            raise InputError(
                f"{display_path(path)} has different weights under `{chosen_key}` and `{key}`; "
                "save the ones that you mean as a plain state dict, and give that file"
            )
    if unused_keys := ", ".join(f"`{key}`" for key in keys_with_tensors if key != chosen_key):
        log.info(
            f"{display_path(path)}: the weights are those under `{chosen_key}`, "
            f"and not the tensors under {unused_keys}"
        )
    return state_dicts[chosen_key]


def is_tensor(value: Any) -> bool:
    """Return whether the value is a tensor, or the placeholder of a dense one."""
    return torch.is_tensor(value) or tensor_placeholder(value) is not None


def has_same_tensors(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether two state dicts have the same names, and the same bits in each tensor."""
    return first.keys() == second.keys() and all(
        is_identical(value, second[name]) for name, value in first.items() if torch.is_tensor(value)
    )


def tensor_placeholder(value: Any) -> Placeholder | None:
    """Return the placeholder that describes a dense tensor or a parameter's data, or None for other values.

    torch pickles a tensor as a call of one of its `_rebuild_…` functions. The placeholder for that call is an
    instance of a class that has the function's name.
    """
    function_name = type(value).__name__
    if function_name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return tensor_placeholder(value.arguments[0])
    return value if function_name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3") else None


class Archive:
    """A zip file written by torch.save, with the pickle in `data.pkl` and each storage's bytes in `data/`."""

    def __init__(self, file: zipfile.ZipFile, path: Path) -> None:
        """Wrap a zip file written by `torch.save`. Raise an error if its byte order is not this machine's."""
        self.file = file
        self.path = path
        self.folder = file.namelist()[0].partition("/")[0]
        self.storages: dict[str, Tensor] = {}  # Caching storages lets tied weights share their memory.
        if f"{self.folder}/byteorder" in file.namelist() and self.read("byteorder") != sys.byteorder.encode():
            raise self.unreadable("its bytes are in another order than this machine's")

    def read(self, name: str) -> bytes:
        return self.file.read(f"{self.folder}/{name}")

    def to_tensor(self, value: Any) -> Any:
        """Return the tensor that a placeholder describes. Any other value is returned as it is."""
        placeholder = tensor_placeholder(value)
        if placeholder is None:
            return value
        try:
            storage, offset, size, stride, _, _, *extra_arguments = placeholder.arguments
            if type(placeholder).__name__.endswith("v3"):  # The newer dtypes have no storage class.
                dtype = vars(torch)[extra_arguments.pop(0).__name__]
            else:
                dtype = STORAGE_TYPES[storage.type_name]
            tensor = self.storage(storage.key, dtype).as_strided(size, stride, offset)
            flags = extra_arguments[0] if extra_arguments and extra_arguments[0] else {}
            if flags.get("conj"):
                tensor = tensor.conj()
            return -tensor if flags.get("neg") else tensor
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            # The pickle has passed its checksum, so the file is as the other program's torch wrote it.
            raise self.unreadable(f"it describes a tensor in a way that is not known ({error!r})") from None

    def storage(self, key: str, dtype: torch.dtype) -> Tensor:
        """Return the values of the storage `key` as a flat tensor."""
        if key not in self.storages:
            content = bytearray(self.read(f"data/{key}"))
            if content:
                self.storages[key] = torch.frombuffer(content, dtype=torch.uint8).view(dtype)
            else:
                self.storages[key] = torch.empty(0, dtype=dtype)
        return self.storages[key]

    def unreadable(self, reason: str) -> InputError:
        """Return the error for an undamaged file whose tensors labrig cannot read for `reason`."""
        return InputError(
            f"labrig cannot take the weights from among the Python objects in {display_path(self.path)}: "
            f"{reason}; "
            "save a plain state dict with the program that wrote it"
        )


def read_weights_among_objects(path: Path) -> dict[str, Tensor] | None:
    """Return the weights in a checkpoint that `torch.load(weights_only=True)` refuses for its Python objects.

    The objects are skipped, and no code in the file runs. Return None if the file has no state dict under one
    of WEIGHT_KEYS.
    """
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as file:
            archive = Archive(file, path)
            content = PlaceholderUnpickler(io.BytesIO(archive.read("data.pkl")), errors="replace").load()
            if isinstance(content, dict) and {"format", "labrig"} <= content.keys():
                return None  # labrig writes no objects, so a labrig checkpoint that has any is invalid.
            weights = find_inner_weights(content, path, archive.to_tensor) or {}
    except (InputError, MemoryError):
        raise
    except Exception:  # Damage can show as almost any error.
        raise InvalidCheckpoint(f"{display_path(path)} is truncated, damaged or not a checkpoint") from None
    tensors = {name: value for name, value in weights.items() if torch.is_tensor(value)}
    if tensors:
        log.info(f"{display_path(path)} also holds Python objects, which are skipped and not loaded")
    if skipped_names := [name for name in weights if name not in tensors]:
        log.warning(
            f"{display_path(path)}: these are skipped too, as they are no plain tensors: "
            f"{', '.join(skipped_names)}"
        )
    return tensors or None
