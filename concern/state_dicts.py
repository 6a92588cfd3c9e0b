"""Opening files of tensors without unpickling any object."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from concern.errors import InputError
from concern.files import display_path


class InvalidCheckpoint(InputError):
    """The file exists, but is damaged, unsafe to load or not a checkpoint."""


class HoldsObjects(InvalidCheckpoint):
    """The file contains objects that `torch.load(weights_only=True)` refuses to unpickle."""


def load_tensors(path: Path, lazily: bool = False, checks: bool = True) -> Any:
    """Load a file written by torch.save or by safetensors. The format is detected from the first bytes.

    Args:
        lazily: Memory-map the tensors of a torch.save archive, so that each is read only when it is used.
        checks: Verify the checksums that torch.save writes.
    """
    if path.is_dir():
        raise InputError(
            f"there is no checkpoint {path.absolute()}, which is a folder; name one such as model/final in it"
        )
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path.absolute()}")
    try:
        with path.open("rb") as file:
            first_bytes = file.read(9)
        if first_bytes[8:] == b"{":  # A safetensors file begins with the length of its JSON header.
            from safetensors.torch import load_file

            return load_file(path)
        return load_pickled_tensors(path, first_bytes, lazily, checks)
    except PermissionError as error:
        raise InputError(f"cannot read {display_path(path)}: {error.strerror}") from None
    except (HoldsObjects, ImportError, MemoryError):
        raise
    except Exception:  # Damage can show as almost any error.
        raise InvalidCheckpoint(f"{display_path(path)} is truncated, damaged or not a checkpoint") from None


def load_pickled_tensors(path: Path, first_bytes: bytes, lazily: bool, checks: bool) -> Any:
    """Load a file written by torch.save, in the zip format or the older pickle format.

    Raise HoldsObjects if the file is intact, but contains objects that are not safe to load.

    Args:
        first_bytes: The start of the file, which distinguishes a pickle from a damaged file.
        lazily: Memory-map the tensors, if the file is a zip archive.
        checks: Verify the checksums, if the file is a zip archive.
    """
    is_archive = zipfile.is_zipfile(path)
    if is_archive and checks and not has_valid_checksums(path):
        raise zipfile.BadZipFile
    try:
        if path.suffix == ".safetensors":  # Given this path, torch.load would assume the safetensors format.
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily and is_archive)
    except pickle.UnpicklingError:
        if not (is_archive or first_bytes.startswith(pickle.PROTO)):
            raise
        raise HoldsObjects(
            f"{display_path(path)} holds Python objects, which are not safe to load; save a plain state dict"
        ) from None


def has_valid_checksums(file: Path | BinaryIO) -> bool:
    """Return whether a torch.save archive matches its CRC checksums, which torch.load does not verify.

    An archive that was saved without checksums counts as valid.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            # If torch's option to compute checksums is off, it writes zeros instead.
            has_checksums = any(member.CRC for member in archive.infolist())
            return not has_checksums or archive.testzip() is None
    except (PermissionError, MemoryError):
        raise
    except Exception:  # Damage can show as almost any error.
        return False


def is_state_dict(value: Any) -> bool:
    """Return whether this is a dict that holds at least one tensor, and nothing else."""
    return isinstance(value, dict) and bool(value) and all(map(torch.is_tensor, value.values()))


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """Return the plain state dict in a file. Raise InputError if the file holds anything else."""
    if not is_state_dict(state := load_tensors(path)):
        raise InputError(f"{display_path(path)} is not a plain state dict")
    return state
