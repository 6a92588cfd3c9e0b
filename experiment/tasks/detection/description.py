"""Plain JSON in an exported detector's metadata, which tells other programs how to use the file."""

from typing import Any

from concern.imaging.pixels import describe_style
from data.detection.augment import AugmentDetectionData
from data.detection.augmenters import MAX_ENLARGED_SIDE, STRIDE, Resize, ShortSide, Size
from data.detection.sample import MakeICDARData
from data.processes.keys import FilterKeys
from data.processes.normalize import NormalizeImage
from experiment.tasks.detection.detector import Detector
from structure.detection.representer import MIN_KERNEL_THICKNESS, MIN_REGION_THICKNESS, SegDetectorRepresenter

DESCRIPTION_ENTRY = "labrig_detector"
NO_RESIZING = {"width": None, "height": None, "short_side": None, "factor": 1, "round_up_to": 1}


def describe(detector: Detector) -> dict[str, Any]:
    """Return a detector's preprocessing and postprocessing as JSON values, for programs other than labrig.

    The sections are `resize`, `input` (normalisation and padding) and `regions` (postprocessing). A section
    is None if plain settings cannot describe it, as with a user's process or subclass.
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
    """Return the `resize` section of an exported detector's metadata, which says how these processes resize.

    The result is None if they resize more than once, or in a way that the section's keys cannot describe.
    """
    augmenters = [augmenter for resizer in resizers for augmenter in resizer.augmenters]
    rule: dict[str, Any] | None = None
    if not augmenters and not any(resizer.keep_ratio for resizer in resizers):
        rule = {}
    elif len(augmenters) == len(resizers) == 1:
        rule = resize_rule(augmenters[0], resizers[0].keep_ratio)
    return None if rule is None else NO_RESIZING | rule | {"longest_enlarged": MAX_ENLARGED_SIDE}


def resize_rule(augmenter: Any, keep_ratio: bool) -> dict[str, Any] | None:
    """Return how an augmenter resizes, such as `{"width": 640, "height": 480}`, for export metadata.

    `keep_ratio` is the setting of the AugmentDetectionData that contains the augmenter. The result is None if
    the resizing cannot be described by such keys.
    """
    if type(augmenter) is ShortSide and not keep_ratio:
        return {"short_side": augmenter.size, "round_up_to": STRIDE}
    if type(augmenter) is not Resize:
        return None
    size = augmenter.size
    if isinstance(size, int | float) and size < 16:  # Resize treats such a number as a scale factor.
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
    """Return the `regions` section of a detector's export metadata, which says how a map becomes regions.

    The result is None unless the representer is exactly the built-in SegDetectorRepresenter.
    """
    if type(representer) is not SegDetectorRepresenter:
        return None
    names = ("thresh", "box_thresh", "max_candidates", "polygon", "shrink_ratio")
    return {name: getattr(representer, name) for name in names} | {
        "grow_ratio": None if representer.shrink_ratio else representer.growth_factor,
        "smallest_kernel": 0 if representer.shrink_ratio or representer.polygon else MIN_KERNEL_THICKNESS,
        "smallest_region": MIN_REGION_THICKNESS,
    }
