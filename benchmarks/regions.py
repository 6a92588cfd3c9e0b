"""From real probability maps to boxes, over thresholding and findContours alone."""

import cv2
import numpy as np
import torch

from benchmarks.harness import SHARED, compare, need_shared, on_one_core, timed
from structure.detection.representer import SegDetectorRepresenter

KINDS = {"ic15": ("street scenes", 2.5), "sroie": ("receipts", 5)}


def measure(prefix: str) -> None:
    files = sorted((SHARED / "reference/postprocess").glob(f"{prefix}_*.png"))
    maps = [cv2.imread(str(file), cv2.IMREAD_GRAYSCALE).astype(np.float32) / 255 for file in files]
    representer = SegDetectorRepresenter()

    def boxes() -> None:
        for one in maps:
            representer.represent({"shape": [one.shape]}, torch.from_numpy(one)[None, None])

    def contours() -> None:
        for one in maps:
            cv2.findContours(
                (one > representer.thresh).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
            )

    title, target = KINDS[prefix]
    compare(f"{len(maps)} {title}", timed(boxes), timed(contours), 31, f"≤ {target}")


if __name__ == "__main__":
    need_shared()
    on_one_core()
    for prefix in KINDS:
        measure(prefix)
