"""How to use an exported detector with no labrig at all, as plain JSON for its metadata."""

from typing import Any

from concern.imaging.pixels import described
from data.detection.augment import AugmentDetectionData
from data.detection.augmenters import LONGEST_ENLARGED, STRIDE, Resize, ShortSide, Size
from data.detection.sample import MakeICDARData
from data.processes.keys import FilterKeys
from data.processes.normalize import NormalizeImage
from experiment.tasks.detection.detector import Detector
from structure.detection.representer import SMALLEST_KERNEL, SMALLEST_REGION, SegDetectorRepresenter

KEY = "labrig_detector"
OWN_SIZE = {"width": None, "height": None, "short_side": None, "factor": 1, "round_up_to": 1}


def describe(detector: Detector) -> dict[str, Any]:
    """A section is None where only code can say what is done, as with a user's own process."""
    steps: list[Any] = [one for one in detector.processes if type(one) not in (MakeICDARData, FilterKeys)]
    *resizers, last = steps or [None]
    is_plain = type(last) is NormalizeImage and all(type(one) is AugmentDetectionData for one in resizers)
    return {
        "resize": resizing(resizers) if is_plain else None,
        "input": described(last.style) | {"pad_to": STRIDE} if is_plain else None,
        "regions": tracing(detector.representer),
    }


def resizing(resizers: list[Any]) -> dict[str, Any] | None:
    moves = [(one, resizer.keep_ratio) for resizer in resizers for one in resizer.augmenters]
    rule: dict[str, Any] | None
    if not moves:
        rule = None if any(one.keep_ratio for one in resizers) else {}
    else:
        rule = rule_of(*moves[0]) if len(moves) == len(resizers) == 1 else None
    return None if rule is None else OWN_SIZE | rule | {"longest_enlarged": LONGEST_ENLARGED}


def rule_of(augmenter: Any, keep_ratio: bool) -> dict[str, Any] | None:
    if type(augmenter) is ShortSide and not keep_ratio:
        return {"short_side": augmenter.size, "round_up_to": STRIDE}
    if type(augmenter) is not Resize:
        return None
    size = augmenter.size
    if isinstance(size, int | float) and size < 16:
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


def tracing(representer: Any) -> dict[str, Any] | None:
    if type(representer) is not SegDetectorRepresenter:
        return None
    names = ("thresh", "box_thresh", "max_candidates", "polygon", "shrink_ratio")
    return {name: getattr(representer, name) for name in names} | {
        "grow_ratio": None if representer.shrink_ratio else representer.margin(1, 1),
        "smallest_kernel": 0 if representer.shrink_ratio or representer.polygon else SMALLEST_KERNEL,
        "smallest_region": SMALLEST_REGION,
    }
