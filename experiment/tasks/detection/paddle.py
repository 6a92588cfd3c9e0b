"""PaddleOCR's DB detectors as ONNX files, with the settings that RapidOCR 1.4 runs them with."""

from typing import Any

import cv2
import numpy as np

from concern.errors import InputError
from concern.files import shown
from concern.roles import Sample
from data.detection.augmenters import STRIDE, capped
from experiment.inference.onnx_session import is_fixed
from experiment.tasks.detection.detector import Size
from experiment.tasks.detection.onnx_detector import OnnxDetector, OnnxFile
from experiment.tasks.detection.spec import Changes, build_spec
from structure.detection.representer import SegDetectorRepresenter

SPEC = {
    "structure": {
        "representer": {
            "class": "SegDetectorRepresenter",
            "thresh": 0.3,
            "box_thresh": 0.5,
            "grow_ratio": 1.6,
        }
    },
    "processes": [],
}
LONGEST_SIDE, SHORTEST_SIDE = 2000, 736


def is_paddle_detector(file: OnnxFile) -> bool:
    if not file.is_paddles:
        return False
    image, result = file.inputs[0].shape, file.outputs[0].shape
    return len(image) == len(result) == 4 and (image[1], result[1]) == (3, 1)


class DilatingRepresenter(SegDetectorRepresenter):
    def kernels(self, probability: np.ndarray) -> np.ndarray:
        return cv2.dilate(super().kernels(probability), np.ones((2, 2), np.uint8))


class PaddleDetector(OnnxDetector):
    def __init__(self, file: OnnxFile, changes: Changes) -> None:
        if any(map(is_fixed, file.inputs[0].shape[2:])):
            raise InputError(f"{shown(file.path)} takes images of one size only; convert it with free sizes")
        parts, _ = build_spec(SPEC, changes, file.path)
        super().__init__(file, parts.processes, DilatingRepresenter(**vars(parts.structure.representer)))

    def size_for(self, width: int, height: int) -> Size:
        """A large image is reduced, and then a small one is enlarged."""
        if self.processes:  # the user's own resizing
            return super().size_for(width, height)
        size = (width, height)
        if max(size) > LONGEST_SIDE:
            size = scaled(size, LONGEST_SIDE / max(size))
        enlarged = scaled(size, max(SHORTEST_SIDE / min(size), 1))
        return scaled(capped(width, height, *enlarged), 1)

    def prepare(self, image: np.ndarray, size: Size | None = None, name: str = "") -> Sample:
        return super().prepare(image, size or self.size_for(image.shape[1], image.shape[0]), name)

    def normalized(self, images: list[Any]) -> np.ndarray:
        """BGR, from −1 to 1."""
        return cv2.dnn.blobFromImages(images, 1 / 127.5, mean=(127.5,) * 3)


def scaled(size: tuple[float, float], factor: float) -> Size:
    """To the nearest multiples of the stride."""
    width, height = (max(round(int(side * factor) / STRIDE), 1) * STRIDE for side in size)
    return width, height
