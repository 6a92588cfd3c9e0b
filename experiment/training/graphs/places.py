"""Naming the line of the user's code that is behind something."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from concern.files import shown

TORCH = str(Path(torch.__file__).parent)
FRAMEWORK = str(Path(__file__).parents[2])
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def is_users(filename: str) -> bool:
    return not (is_installed(filename) or filename.startswith((FRAMEWORK + "/", STANDARD_LIBRARY, "<frozen")))


def cause_among(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Of frames from the innermost outwards: the user's first, or else that of a library other than torch."""
    places = []
    for frame, line in frames:
        if frame.f_code.co_name == "run_passes":  # beyond lie the loop and whatever started it
            break
        places.append((frame.f_code.co_filename, line))
    users = [place for place in places if is_users(place[0])]
    others = [place for place in places if not place[0].startswith((TORCH, FRAMEWORK, "<"))]
    if not (candidates := users or others):
        return "the step"
    filename, line = candidates[0]
    return f"{shown(Path(filename))}:{line}: `{linecache.getline(filename, line).strip()}`"


def place_of_call() -> str:
    return cause_among(traceback.walk_stack(sys._getframe()))


def place_of_error(error: Exception) -> str:
    place = cause_among(reversed(list(traceback.walk_tb(error.__traceback__))))
    reason = str(error).strip().partition("\n")[0]
    return f"{place} failed in the capture ({reason})"
