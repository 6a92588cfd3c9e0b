"""Naming the line of code that keeps a step from being replayed, for a message to the user."""

import inspect
import linecache
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from concern.code_origin import INSTALLATION_FOLDERS, is_labrig_file, is_user_file
from concern.files import display_path
from experiment.training.device_step import DeviceStep

TORCH_FOLDER = Path(torch.__file__).parent
# The stack frames outside these functions belong to the loop and its callers, which are never to blame.
OUTERMOST_CODE = (DeviceStep.run_passes.__code__, DeviceStep.update.__code__)


def lines_to_blame(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int]]:
    """Return the file and number of the lines that most likely prevent a CUDA graph, the innermost first.

    `frames` has each stack frame with its line number, from the innermost outwards. The result has the user's
    innermost line, and before it the innermost line of a library other than torch that this has led to.
    Either may be missing.
    """
    lines: list[tuple[str, int]] = []
    for frame, number in frames:
        filename = frame.f_code.co_filename
        if frame.f_code in OUTERMOST_CODE:
            break
        if is_user_file(filename):
            return [*lines, (filename, number)]
        if not lines and is_third_party_file(filename):
            lines.append((filename, number))
    return lines


def line_to_blame(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return the user's innermost line among the frames, or else a library's, or else "the step"."""
    lines = lines_to_blame(frames)
    return describe_line(*lines[-1]) if lines else "the step"


def describe_line(filename: str, number: int) -> str:
    """Return a source line as its file, line number and text."""
    return f"{display_path(Path(filename))}:{number}: `{linecache.getline(filename, number).strip()}`"


def describe_wait(filename: str, number: int) -> str:
    """Return a sentence that names the line that is now waiting for the GPU, and the lines that led to it."""
    callers = lines_to_blame(traceback.walk_stack(inspect.currentframe()))
    clauses = [f"{describe_line(filename, number)} waits for the GPU, to read a value or to send one"]
    clauses += [
        f"it is reached from {describe_line(*line)}" for line in callers if line != (filename, number)
    ]
    return "; ".join(clauses)


def is_third_party_file(filename: str) -> bool:
    """Return whether the file is part of an installed package other than torch and labrig."""
    path = Path(filename)
    is_installed = not INSTALLATION_FOLDERS.isdisjoint(path.parts)
    return is_installed and not (is_labrig_file(filename) or path.is_relative_to(TORCH_FOLDER))


def describe_current_line() -> str:
    """Return the line of the user's or a library's code that led to this call."""
    return line_to_blame(traceback.walk_stack(inspect.currentframe()))


def describe_capture_error(error: Exception) -> str:
    """Return a sentence with the line that raised an error during a capture, and the error's reason."""
    line = line_to_blame(reversed(list(traceback.walk_tb(error.__traceback__))))
    reason = str(error).strip().partition("\n")[0]
    return f"{line} failed in the capture ({reason})"
