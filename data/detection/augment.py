"""Moving an image and its polygons together."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np

from concern.config.slots import Objection, Role
from concern.roles import Sample
from data.detection.augmenters import Augmenter, Resize, ShortSide, capped, rounded_up, stretch
from data.detection.clipping import polys_on_image
from data.detection.sample import moved, polys_of
from data.processes.warp import Geometric, Warp


class AugmentDetectionData(Geometric):
    """Flip, rotate and resize an image with its polygons; adds `polys`, `shape` and `is_training`.

    Args:
        augmenter_args: Augmenters, each written `[Name, args…]` or `{cls: Name, …}`.
        only_resize: For validation: leave the polygons in the original image's coordinates.
        keep_ratio: With `only_resize`, the width follows the height, rounded up to a multiple of 32.
    """

    def __init__(
        self,
        augmenter_args: Sequence[Annotated[Augmenter, Role("augmenter", listed=True)]] = (),
        only_resize: bool = False,
        keep_ratio: bool = False,
    ) -> None:
        self.augmenters = augmenter_args
        self.only_resize = only_resize
        self.keep_ratio = keep_ratio

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if arguments.get("keep_ratio") and not arguments.get("only_resize"):
            fix = "add `only_resize: true`, or give Resize `width: keep-aspect-ratio`"
            yield Objection("keep_ratio", "`keep_ratio` works only with `only_resize`", fix)
        if arguments.get("only_resize"):
            kinds = [augmenter.component for augmenter in arguments.get("augmenter_args", ())]
            if others := [kind.__name__ for kind in kinds if kind not in (Resize, ShortSide)]:
                problem = f"{others[0]} does nothing under `only_resize`"
                yield Objection("augmenter_args", problem, "keep Resize alone")

    def compose(self, sample: Sample) -> Sample:
        polys = polys_of(sample) if self.only_resize else polys_on_image(sample)
        image = Warp.of(sample["image"])
        matrix, result = np.eye(3), image
        for augmenter in self.augmenters:
            move = augmenter.move(result.width, result.height, sample["rng"])
            matrix, result = move.matrix @ matrix, result.then(*move)
        if not self.only_resize:
            sample["polys"] = moved(polys, matrix)
        elif self.keep_ratio:
            size = (image.width, image.height)
            width, height = capped(*size, result.height * image.width / image.height, result.height)
            result = image.then(*stretch(*size, rounded_up(width), height))
        sample["image"] = result
        sample["is_training"] = not self.only_resize
        return sample
