"""What surrounds every workflow: its messages, and torch's global settings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from concern.errors import InputError, RunError
from experiment.config import ExperimentConfig
from experiment.distributed.ranks import is_launched
from experiment.run.console import Console, console

log = logging.getLogger("labrig")


@contextmanager
def showing_messages(config: ExperimentConfig) -> Iterator[Console]:
    """Show messages, and give a failure in a component its place in the file."""
    with console(config.settings.logger.level) as terminal:
        for warning in config.document.warnings:
            log.warning(str(warning))
        with locating_errors(config):
            yield terminal


@contextmanager
def locating_errors(config: ExperimentConfig) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        config.construction.locate(error)
        if "env:// rendezvous" in str(error) and not is_launched():
            error.add_note(
                "one process has no group; call `fully_shard` only if `torch.distributed.is_initialized()`"
            )
        raise


@contextmanager
def torch_settings(config: ExperimentConfig, saved_threads: int | None) -> Iterator[None]:
    """The number of threads changes sums, so a checkpoint's number holds unless the file gives one."""
    cudnn, benchmark = torch.backends.cudnn, config.settings.cudnn_benchmark
    threads, flags = torch.get_num_threads(), (cudnn.benchmark, cudnn.deterministic)
    torch.set_num_threads(config.settings.threads or saved_threads or threads)
    cudnn.benchmark, cudnn.deterministic = benchmark, not benchmark
    try:
        with allowing_tf32(config.settings.tf32):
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
