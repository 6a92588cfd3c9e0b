"""What surrounds every workflow: its messages, and torch's global settings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from concern.errors import InputError, RunError
from experiment.distributed.ranks import is_launched
from experiment.recipe import Recipe
from experiment.run.console import Console, console

log = logging.getLogger("labrig")


@contextmanager
def showing_messages(recipe: Recipe) -> Iterator[Console]:
    """Show messages, and give a failure in a component its place in the file."""
    with console(recipe.setting("logger", "level", default="info")) as terminal:
        for warning in recipe.document.warnings:
            log.warning(str(warning))
        with locating_errors(recipe):
            yield terminal


@contextmanager
def locating_errors(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        recipe.construction.locate(error)
        if "env:// rendezvous" in str(error) and not is_launched():
            error.add_note(
                "one process has no group; call `fully_shard` only if `torch.distributed.is_initialized()`"
            )
        raise


@contextmanager
def torch_settings(recipe: Recipe, saved_threads: int | None) -> Iterator[None]:
    """The number of threads changes sums, so a checkpoint's number holds unless the file gives one."""
    cudnn, benchmark = torch.backends.cudnn, recipe.setting("cudnn_benchmark", default=False)
    threads, flags = torch.get_num_threads(), (cudnn.benchmark, cudnn.deterministic)
    torch.set_num_threads(recipe.setting("threads") or saved_threads or threads)
    cudnn.benchmark, cudnn.deterministic = benchmark, not benchmark
    try:
        with allowing_tf32(recipe.setting("tf32")):
            yield
    finally:
        torch.set_num_threads(threads)
        cudnn.benchmark, cudnn.deterministic = flags


@contextmanager
def allowing_tf32(allowed: bool | None) -> Iterator[None]:
    if allowed is None:  # torch refuses even to read these flags if the user's code has set its newer ones
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
