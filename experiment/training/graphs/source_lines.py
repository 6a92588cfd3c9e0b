"""Naming the line of code that keeps a step from being replayed, for a message to the user."""

import inspect
import linecache
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from concern.code_origin import is_labrig_file, is_user_file
from concern.files import display_path
from experiment.training.device_step import DeviceStep

TORCH_FOLDER = Path(torch.__file__).parent
# The stack frames outside these functions belong to the loop and its callers, which are never to blame.
OUTERMOST_CODE = (DeviceStep.run_passes.__code__, DeviceStep.update.__code__)


def line_to_blame(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return the source line that most likely prevents a CUDA graph, as its file, line number and text.

    `frames` has each stack frame with its line number, from the innermost outwards. The user's innermost line
    is chosen, or else that of a library other than torch. If there is neither, the result is "the step".
    """
    lines = []
    for frame, number in frames:
        if frame.f_code in OUTERMOST_CODE:
            break
        lines.append((frame.f_code.co_filename, number))
    user_lines = [(filename, number) for filename, number in lines if is_user_file(filename)]
    library_lines = [(filename, number) for filename, number in lines if is_third_party_file(filename)]
    if not user_lines and not library_lines:
        return "the step"
    filename, number = (user_lines or library_lines)[0]
    return f"{display_path(Path(filename))}:{number}: `{linecache.getline(filename, number).strip()}`"


def is_third_party_file(filename: str) -> bool:
    """Return whether the name is that of a real file, which belongs neither to torch nor to labrig."""
    is_generated = filename.startswith("<")
    return not (is_generated or is_labrig_file(filename) or Path(filename).is_relative_to(TORCH_FOLDER))


def describe_current_line() -> str:
    """Return the line of the user's or a library's code that led to this call."""
    return line_to_blame(traceback.walk_stack(inspect.currentframe()))


def describe_capture_error(error: Exception) -> str:
    """Return a sentence with the line that raised an error during a capture, and the error's reason."""
    line = line_to_blame(reversed(list(traceback.walk_tb(error.__traceback__))))
    reason = str(error).strip().partition("\n")[0]
    return f"{line} failed in the capture ({reason})"
