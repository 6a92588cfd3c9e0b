"""The size to which validation resizes an image, and scaled versions of it."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from concern.config.bounds import MAX_IMAGE_SIDE
from concern.config.plan import Call, calls_in
from data.detection.augment import AugmentDetectionData
from data.detection.augmenters import MIN_PIXELS, STRIDE, Resize, ShortSide, Size
from experiment.inference.preparation import is_subclass
from experiment.inference.stored_config import settings_for

Resizing = Resize | ShortSide


def resizers_in(plan: Any) -> list[Call]:
    """Return the constructor call of each AugmentDetectionData in a plan that only resizes, once each."""
    calls = dict.fromkeys(calls_in(plan))
    return [
        call
        for call in calls
        if is_subclass(call.component, AugmentDetectionData) and call.arguments.get("only_resize")
    ]


def has_one_size(resizers: Iterable[Call]) -> bool:
    """Return whether these planned data processes exist, and all have the same single augmenter."""
    sizes = [settings_for(resizer.arguments.get("augmenter_args", [])) for resizer in resizers]
    return bool(sizes) and len(sizes[0]) == 1 and all(size == sizes[0] for size in sizes)


def scale_resizing(resizing: Resizing, factor: float) -> Resizing:
    """Return an augmenter that gives images about `factor` times as long and as high as `resizing` does."""
    size: Any = resizing.size
    if isinstance(size, Size):
        size = Size(scale_length(size.width, factor), scale_length(size.height, factor))
    elif isinstance(size, int | float) and size < MIN_PIXELS:  # Resize reads such a number as a factor.
        size = min(round(size * factor, 2), MIN_PIXELS - 1)
    else:
        size = scale_length(size, factor)
    return type(resizing)(size)


def scale_length(length: Any, factor: float) -> Any:
    """Return a number of pixels times `factor`, rounded to a multiple of 32. A word or a range is kept."""
    if not isinstance(length, int | float):
        return length
    return min(max(round(length * factor / STRIDE), 1) * STRIDE, MAX_IMAGE_SIDE)


def as_written(resizing: Resizing) -> list[Any]:
    """Return an augmenter as an experiment file has it, such as `["Resize", {"height": 736}]`."""
    size: Any = resizing.size
    if isinstance(size, Size):
        size = {side: length for side, length in asdict(size).items() if length != "keep"}
    return [type(resizing).__name__, size]


def describe_size(resizing: Resizing | None) -> str:
    """Return an augmenter's size in a few words, such as "height 736". None means that it is not known."""
    if resizing is None:
        return "the loader's size"
    _, size = as_written(resizing)
    if isinstance(size, dict):
        return ", ".join(f"{side} {length}" for side, length in size.items() if not isinstance(length, str))
    return f"short side {size}" if isinstance(resizing, ShortSide) else f"Resize {size}"
