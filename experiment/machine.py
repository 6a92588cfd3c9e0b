"""Setting torch up as an experiment asks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from concern.errors import InputError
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
def machine_for(recipe: Recipe, saved_threads: int | None) -> Iterator[torch.device]:
    """The number of threads changes sums, so a checkpoint's number holds unless the file gives one."""
    cudnn, benchmark = torch.backends.cudnn, recipe.setting("cudnn_benchmark", default=False)
    threads, flags = torch.get_num_threads(), (cudnn.benchmark, cudnn.deterministic)
    torch.set_num_threads(recipe.setting("threads") or saved_threads or threads)
    cudnn.benchmark, cudnn.deterministic = benchmark, not benchmark
    try:
        yield choose_device(recipe.setting("device", default="auto"))
    finally:
        torch.set_num_threads(threads)
        cudnn.benchmark, cudnn.deterministic = flags
