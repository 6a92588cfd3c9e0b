"""Pictures of what the detector found."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any

import cv2
import numpy as np
from pydantic import PositiveInt

from concern.config.markers import NoEffect
from concern.imaging.pixels import denormalize
from structure.detection.measurer import match_batch
from structure.detection.representer import Detections, crop_padding

# These are green, orange, magenta and grey, as BGR.
COLOURS = {"matched": (90, 175, 0), "missed": (0, 150, 255), "false": (230, 40, 230), "ignored": (150,) * 3}
LEGEND_HEIGHT = 26


@dataclass
class SegDetectorVisualizer:
    """Draw each image with its matched, missed, false and ignored regions, next to its probability map.

    Args:
        vis_num: The maximum number of pictures from one batch; by default all.
        eager_show: DB's switch for showing pictures in a window. labrig saves them instead.
    """

    vis_num: PositiveInt | None = None
    eager_show: Annotated[bool, NoEffect("pictures are saved, not shown")] = False

    def visualize(self, batch: dict[str, Any], output: Detections, interested: Any) -> dict[str, np.ndarray]:
        """Return a BGR picture of each image's detections and labels, keyed by the stem of its file name.

        `output` is the representer's `(regions, scores)`. `interested` is normally the model's probability
        maps, each of which is then drawn next to its image.
        """
        images = crop_padding(batch, batch["image"])
        # A measurer of the user's own may pass on something other than the prediction.
        maps = crop_padding(batch, interested) if hasattr(interested, "detach") else None
        pictures = {}
        for index, matching in enumerate(match_batch(batch, output)[: self.vis_num]):
            truths, regions = batch["polygons"][index], output[0][index]
            groups = {
                "matched": [regions[number] for _, number in matching.matched],
                "missed": [truths[number] for number in matching.missed],
                "false": [regions[number] for number in matching.false_positives],
                "ignored": [truths[number] for number in np.flatnonzero(batch["ignore_tags"][index])],
            }
            style = batch["normalization"][index] if "normalization" in batch else "db"
            image = denormalize(images[index], style)
            draw_outlines(image, groups, batch["shape"][index])
            panels = [image]
            if maps is not None:
                shades = (np.nan_to_num(maps[index][0]) * 255).astype(np.uint8)
                panels.append(cv2.applyColorMap(shades, cv2.COLORMAP_INFERNO))
            picture = np.hstack(panels)
            name = PurePath(batch["filename"][index]).stem
            pictures[name] = np.vstack([draw_legend(groups, picture.shape[1]), picture])
        return pictures


def draw_outlines(image: np.ndarray, groups: dict[str, list[Any]], original_shape: Any) -> None:
    """Draw each group of polygons on the image, in the colour that COLOURS has for the group's name.

    The polygons are in the coordinates of the original image, whose (height, width) is `original_shape`.
    """
    scale = (image.shape[1] / int(original_shape[1]), image.shape[0] / int(original_shape[0]))
    for kind, polygons in groups.items():
        outlines = [(np.asarray(polygon) * scale).round().astype(np.int32) for polygon in polygons]
        cv2.polylines(image, outlines, True, COLOURS[kind], 2, cv2.LINE_AA)


def draw_legend(groups: dict[str, list[Any]], width: int) -> np.ndarray:
    """Return a BGR strip that shows each group's colour, with its name and its number of polygons."""
    strip = np.full((LEGEND_HEIGHT, width, 3), 255, dtype=np.uint8)
    left = 6
    for kind, polygons in groups.items():
        label = f"{len(polygons)} {kind}"
        cv2.rectangle(strip, (left, 7), (left + 12, 19), COLOURS[kind], cv2.FILLED)
        cv2.putText(strip, label, (left + 17, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)
        left += 32 + cv2.getTextSize(label, cv2.FONT_HERSHEY_SIMPLEX, 0.45, 1)[0][0]
    return strip
