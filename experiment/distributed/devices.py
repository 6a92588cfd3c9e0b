"""Choosing each process's device."""

import logging
import os
import re

import torch

from concern.errors import InputError
from experiment.distributed.ranks import current_rank, declared_local_rank, local_rank

log = logging.getLogger("labrig")


def validate_device_name(text: str) -> str:
    """Return `text` unchanged if it is a valid value for `device`, and raise ValueError otherwise."""
    if not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:\d{1,2})?", text, re.ASCII):
        raise ValueError("write `auto`, `cpu`, `cuda`, `cuda:1`, `mps` or `xpu`")
    return text


def choose_device(name: str) -> torch.device:
    """Return the device of this name, or raise InputError if this machine lacks it.

    `auto` is a CUDA GPU if there is one, and else the CPU. A device with an index is made the current one.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(validate_device_name(name))
    except ValueError as error:
        raise InputError(f"there is no device `{name}`; {error}") from None
    if device.type == "cpu":
        return device
    module = torch.get_device_module(device)
    count = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= count:
        raise InputError(
            f"there is no device `{name}`: torch finds {count} of that kind here; try --device cpu"
        )
    if device.index is not None and hasattr(module, "set_device"):
        module.set_device(device)
    return device


def device_of_process(device: torch.device) -> torch.device:
    """Return the device that this process computes on, given the `device` of the experiment.

    With several processes, each takes the GPU of its local rank, unless `device` has an index.
    """
    if device.type != "cuda" or current_rank().size == 1:
        return device
    if device.index is not None:
        log.warning(f"all processes share {device}; set `device: cuda` to give each its own GPU")
        return device
    if torch.cuda.device_count() == 1 and "LOCAL_WORLD_SIZE" not in os.environ:
        return device  # A scheduler has made a different GPU visible to each process.
    if declared_local_rank() is None and current_rank().rank >= torch.cuda.device_count():
        raise InputError(
            f"process {current_rank().rank} cannot tell which of this machine's GPUs is its own; "
            "set LOCAL_RANK to its number on this machine, beside RANK and WORLD_SIZE"
        )
    return choose_device(f"cuda:{local_rank()}")
