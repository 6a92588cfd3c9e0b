"""Plain JSON in an exported detector's metadata, which tells other programs how to use the file."""

from typing import Any

from concern.imaging.pixels import describe_style
from data.detection.augment import AugmentDetectionData
from data.detection.augmenters import LONGEST_ENLARGED, STRIDE, Resize, ShortSide, Size
from data.detection.sample import MakeICDARData
from data.processes.keys import FilterKeys
from data.processes.normalize import NormalizeImage
from experiment.tasks.detection.detector import Detector
from structure.detection.representer import SMALLEST_KERNEL, SMALLEST_REGION, SegDetectorRepresenter

DESCRIPTION_ENTRY = "labrig_detector"
NO_RESIZING = {"width": None, "height": None, "short_side": None, "factor": 1, "round_up_to": 1}


def describe(detector: Detector) -> dict[str, Any]:
    """Return the sections `resize`, `input` and `regions` for a detector.

    A section is None where only code can say what is done, as with a process of the user's or a subclass.
    """
    steps: list[Any] = [
        process for process in detector.processes if type(process) not in (MakeICDARData, FilterKeys)
    ]
    *resizers, last = steps or [None]
    is_plain = type(last) is NormalizeImage and all(
        type(resizer) is AugmentDetectionData for resizer in resizers
    )
    return {
        "resize": resize_section(resizers) if is_plain else None,
        "input": describe_style(last.style) | {"pad_to": STRIDE} if is_plain else None,
        "regions": regions_section(detector.representer),
    }


def resize_section(resizers: list[AugmentDetectionData]) -> dict[str, Any] | None:
    """Return the section `resize` for these processes.

    The result is None if they resize more than once, or by no plain rule.
    """
    augmenters = [augmenter for resizer in resizers for augmenter in resizer.augmenters]
    rule: dict[str, Any] | None = None
    if not augmenters and not any(resizer.keep_ratio for resizer in resizers):
        rule = {}
    elif len(augmenters) == len(resizers) == 1:
        rule = resize_rule(augmenters[0], resizers[0].keep_ratio)
    return None if rule is None else NO_RESIZING | rule | {"longest_enlarged": LONGEST_ENLARGED}


def resize_rule(augmenter: Any, keep_ratio: bool) -> dict[str, Any] | None:
    """Return the keys of the section `resize` that an augmenter sets, or None if no keys can describe it."""
    if type(augmenter) is ShortSide and not keep_ratio:
        return {"short_side": augmenter.size, "round_up_to": STRIDE}
    if type(augmenter) is not Resize:
        return None
    size = augmenter.size
    if isinstance(size, int | float) and size < 16:  # Resize takes such a number for a factor.
        return None if keep_ratio else {"factor": size}
    match (size.width, size.height) if isinstance(size, Size) else (size, size):
        case _, int(height) if keep_ratio:
            return {"height": height, "round_up_to": STRIDE}
        case _ if keep_ratio:
            return None
        case int(width), int(height):
            return {"width": width, "height": height}
        case "keep-aspect-ratio", int(height):
            return {"height": height}
        case int(width), "keep-aspect-ratio":
            return {"width": width}
    return None


def regions_section(representer: Any) -> dict[str, Any] | None:
    """Return the section `regions`, or None unless the representer is exactly the built-in one."""
    if type(representer) is not SegDetectorRepresenter:
        return None
    names = ("thresh", "box_thresh", "max_candidates", "polygon", "shrink_ratio")
    return {name: getattr(representer, name) for name in names} | {
        "grow_ratio": None if representer.shrink_ratio else representer.margin(1, 1),
        "smallest_kernel": 0 if representer.shrink_ratio or representer.polygon else SMALLEST_KERNEL,
        "smallest_region": SMALLEST_REGION,
    }
