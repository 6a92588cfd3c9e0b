"""Opening files of tensors without unpickling any object."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from concern.errors import InputError
from concern.files import shown


class InvalidCheckpoint(InputError):
    """The file exists, but is damaged, unsafe to load or not a checkpoint."""


class HoldsObjects(InvalidCheckpoint):
    """torch's safe loader refuses something in the file."""


def load_tensors(path: Path, lazily: bool = False, checks: bool = True) -> Any:
    """What torch.save or safetensors wrote. `lazily` maps the tensors, and `checks` tests their checksums."""
    if path.is_dir():
        raise InputError(
            f"there is no checkpoint {path.absolute()}, which is a folder; name one such as model/final in it"
        )
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path.absolute()}")
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        is_archive = zipfile.is_zipfile(path)
        if is_archive and checks:
            verify(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily and is_archive)
    except PermissionError as error:
        raise InputError(f"cannot read {shown(path)}: {error.strerror}") from None
    except Exception as error:  # damage can show as almost any error
        is_refusal = isinstance(error, pickle.UnpicklingError)
        if is_refusal and ("Unsupported global" in str(error) or zipfile.is_zipfile(path)):
            raise HoldsObjects(
                f"{shown(path)} holds Python objects, which are not safe to load; save a plain state dict"
            ) from None
        raise InvalidCheckpoint(f"{shown(path)} is truncated, damaged or not a checkpoint") from None


def verify(file: Path | BinaryIO) -> None:
    """torch.load does not look at the checksums that torch.save writes."""
    with zipfile.ZipFile(file) as archive:
        # torch can be told not to compute them, and then writes zeros.
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile


def is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(torch.is_tensor, value.values()))


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    if not is_state_dict(state := load_tensors(path)):
        raise InputError(f"{shown(path)} is not a plain state dict")
    return state
