"""The data process that flips, rotates and resizes an image together with its polygons."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np

from concern.config.markers import Objection, Role
from concern.roles import Sample
from data.detection.augmenters import (
    Augmenter,
    Resize,
    ShortSide,
    limit_enlargement,
    resize_to,
    round_up_to_stride,
)
from data.detection.clipping import polys_on_image
from data.detection.sample import polys_of, transform_polys
from data.processes.warp import Geometric, Warp


class AugmentDetectionData(Geometric):
    """Flip, rotate and resize an image with its polygons. It adds `polys`, `shape` and `is_training`.

    Args:
        augmenter_args: The augmenters to apply in order, each written `[Name, args…]` or `{cls: Name, …}`.
        only_resize: Leave the polygons in the original image's coordinates, as validation needs.
        keep_ratio: With `only_resize`, keep the aspect ratio: compute the width from the new height, and
            round it up to a multiple of 32.
    """

    def __init__(
        self,
        augmenter_args: Sequence[Annotated[Augmenter, Role("augmenter", listed=True)]] = (),
        only_resize: bool = False,
        keep_ratio: bool = False,
    ) -> None:
        """Store the augmenters to apply in order.

        `only_resize` leaves the polygons in the original image's coordinates, as validation needs.
        `keep_ratio` then computes the new width from the new height.
        """
        self.augmenters = augmenter_args
        self.only_resize = only_resize
        self.keep_ratio = keep_ratio

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error for each argument that would have no effect.

        `keep_ratio` requires `only_resize`, and `only_resize` allows no augmenters but Resize and ShortSide.
        """
        if arguments.get("keep_ratio") and not arguments.get("only_resize"):
            fix = "add `only_resize: true`, or give Resize `width: keep-aspect-ratio`"
            yield Objection("keep_ratio", "`keep_ratio` works only with `only_resize`", fix)
        if arguments.get("only_resize"):
            for call in arguments.get("augmenter_args", ()):
                if call.component not in (Resize, ShortSide):
                    problem = f"{call.component.__name__} does nothing under `only_resize`"
                    yield Objection("augmenter_args", problem, "keep Resize alone")
                    break

    def compose(self, sample: Sample) -> Sample:
        """Apply the augmenters to the sample's `image` and, unless `only_resize` is set, to its polygons.

        No pixels are computed yet. `image` becomes a Warp, which holds the original pixels and the combined
        transform, so that the image is resampled only once.
        """
        polys = polys_of(sample) if self.only_resize else polys_on_image(sample)
        original = Warp.of(sample["image"])
        augmented = original
        matrix = np.eye(3)
        for augmenter in self.augmenters:
            move = augmenter.move(augmented.width, augmented.height, sample["rng"])
            matrix = move.matrix @ matrix
            augmented = augmented.then(*move)
        if not self.only_resize:
            sample["polys"] = transform_polys(polys, matrix)
        elif self.keep_ratio:
            size = (original.width, original.height)
            width, height = limit_enlargement(
                *size, augmented.height * original.width / original.height, augmented.height
            )
            augmented = original.then(*resize_to(*size, round_up_to_stride(width), height))
        sample["image"] = augmented
        sample["is_training"] = not self.only_resize
        return sample
