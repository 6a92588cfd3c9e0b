"""Time how long the representer takes to find the boxes in real probability maps, against findContours."""

import cv2
import numpy as np
import torch

from benchmarks.harness import SHARED, compare, need_shared, on_one_core, timed
from structure.detection.representer import SegDetectorRepresenter

KINDS = {"ic15": ("street scenes", 2.5), "sroie": ("receipts", 5)}


def measure(prefix: str) -> None:
    """Print the time of finding boxes over that of thresholding and findContours alone.

    It uses the reference maps whose names start with `prefix`.
    """
    files = sorted((SHARED / "reference/postprocess").glob(f"{prefix}_*.png"))
    maps = [cv2.imread(str(file), cv2.IMREAD_GRAYSCALE).astype(np.float32) / 255 for file in files]
    representer = SegDetectorRepresenter()

    def find_boxes() -> None:
        for probability in maps:
            representer.represent({"shape": [probability.shape]}, torch.from_numpy(probability)[None, None])

    def find_contours() -> None:
        for probability in maps:
            cv2.findContours(
                (probability > representer.thresh).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
            )

    title, target = KINDS[prefix]
    compare(f"{len(maps)} {title}", timed(find_boxes), timed(find_contours), 31, f"≤ {target}")


if __name__ == "__main__":
    need_shared()
    on_one_core()
    for prefix in KINDS:
        measure(prefix)
