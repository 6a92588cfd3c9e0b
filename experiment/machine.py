"""Setting torch up as an experiment asks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from concern.errors import InputError
from experiment.console import log
from experiment.distributed.group import Group, local_rank, own_place
from experiment.distributed.joining import joined
from experiment.experiment import device_name
from experiment.recipe import Recipe


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device_name(name))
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


@contextmanager
def group_for(recipe: Recipe) -> Iterator[tuple[Group, torch.device]]:
    """Join the other processes, if there are any. Each takes a GPU of its own, unless the file names one."""
    name = recipe.setting("device", default="auto")
    device = choose_device(name)
    shared = device.index is not None
    if device.type == "cuda" and own_place().size > 1:
        if shared:
            log.warning(f"all processes share {device}; set `device: cuda` to give each its own GPU")
        elif torch.cuda.device_count() > 1 or "LOCAL_WORLD_SIZE" in os.environ:  # else it was given one
            device = choose_device(f"cuda:{local_rank()}")
    with joined(device, own_device=not shared) as group:
        yield group, device


@contextmanager
def configured(recipe: Recipe, saved_threads: int | None) -> Iterator[None]:
    """The number of threads changes sums, so a checkpoint's number holds unless the file gives one."""
    cudnn, benchmark = torch.backends.cudnn, recipe.setting("cudnn_benchmark", default=False)
    threads, flags = torch.get_num_threads(), (cudnn.benchmark, cudnn.deterministic)
    torch.set_num_threads(recipe.setting("threads") or saved_threads or threads)
    cudnn.benchmark, cudnn.deterministic = benchmark, not benchmark
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        cudnn.benchmark, cudnn.deterministic = flags
