"""Context managers that surround every workflow: for its messages, and for torch's global settings."""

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
    """Show labrig's messages on the terminal during the block, starting with the check's warnings.

    An exception from a component gets a note that says where the experiment file defines that component.
    """
    with console(config.settings.logger.level) as terminal:
        for warning in config.document.warnings:
            log.warning(str(warning))
        with locating_errors(config):
            yield terminal


@contextmanager
def locating_errors(config: ExperimentConfig) -> Iterator[None]:
    """If a component raises an exception in the block, add a note with its location in the experiment file.

    InputError and RunError explain themselves, and propagate unchanged.
    """
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        config.construction.locate(error)
        if isinstance(error, OSError):
            for repository, commit in config.hub.pinned.items():
                note = f"the run needs revision {commit} of {repository}; set its `revision` to use another"
                if note not in getattr(error, "__notes__", ()):
                    error.add_note(note)
        # The text decides only whether a hint is added. The error is raised either way.
        if "env:// rendezvous" in str(error) and not is_launched():
            error.add_note(
                "one process has no group; call `fully_shard` only if `torch.distributed.is_initialized()`"
            )
        if "only Tensors of floating point dtype can require gradients" in str(error):
            error.add_note(
                "a quantised layer cannot be trained; list a new head under `llm_int8_skip_modules`"
            )
        raise


@contextmanager
def in_run_directory(config: ExperimentConfig) -> Iterator[None]:
    """Work in the folder in which the experiment's run was trained during the block, and log that."""
    if config.working_directory:
        log.info(f"relative paths start at {config.working_directory}, where the run was trained")
    with config.in_working_directory():
        yield


@contextmanager
def torch_settings(config: ExperimentConfig, saved_threads: int | None) -> Iterator[None]:
    """Set torch's threads, cuDNN's flags and TF32 as the experiment says, and restore them after the block.

    The number of threads affects the rounding of sums. So unless the experiment sets `threads`, the run uses
    `saved_threads`, the number that its checkpoint was trained with, if there is one.
    """
    cudnn = torch.backends.cudnn
    previous_threads = torch.get_num_threads()
    previous_flags = cudnn.benchmark, cudnn.deterministic
    torch.set_num_threads(config.settings.threads or saved_threads or previous_threads)
    cudnn.benchmark = config.settings.cudnn_benchmark
    cudnn.deterministic = not config.settings.cudnn_benchmark
    try:
        with allowing_tf32(config.settings.tf32):
            yield
    finally:
        torch.set_num_threads(previous_threads)
        cudnn.benchmark, cudnn.deterministic = previous_flags


@contextmanager
def allowing_tf32(allowed: bool | None) -> Iterator[None]:
    """Allow or forbid TF32 in a GPU's matrix products and convolutions during the block.

    With None, torch's settings stay as they are.
    """
    # torch refuses even to read these flags if the user's code has set its newer `fp32_precision` flags.
    if allowed is None:
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous_flags = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = previous_flags
