"""Running a detector's ONNX file, without torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from concern.errors import InputError
from concern.imaging.pixels import normalize_all
from concern.imaging.uint8_array import Uint8Array
from concern.roles import Process, Sample
from data.detection.augmenters import STRIDE
from data.detection.sample import MakeICDARData
from experiment.inference.onnx_session import OnnxSession
from experiment.tasks.detection.detector import Detector


class OnnxFile(OnnxSession):
    """A graph from images to their maps."""

    def maps(self, images: np.ndarray) -> np.ndarray:
        """For normalised images of any size, as (batch, 3, height, width)."""
        height, width = images.shape[-2:]
        if height % STRIDE or width % STRIDE:
            images = np.pad(images, [(0, 0), (0, 0), (0, -height % STRIDE), (0, -width % STRIDE)])
        return self.run(images)[..., :height, :width]


class OnnxDetector(Detector):
    """One of labrig's exports, whose processes and representer are all built in."""

    def __init__(self, file: OnnxFile, processes: Sequence[Process], representer: Any) -> None:
        # MakeICDARData only arranges labels, and after NormalizeImage it would be handed a tensor.
        super().__init__([one for one in processes if not isinstance(one, MakeICDARData)], representer)
        self.file = file

    def prepare(self, image: np.ndarray, size: tuple[int, int] | None = None, name: str = "") -> Sample:
        return {"shape": image.shape[:2]} | super().prepare(image, size, name)

    def run(self, samples: list[Sample]) -> Any:
        maps = self.file.maps(self.normalized([sample["image"] for sample in samples]))
        return self.representer.represent({"shape": [sample["shape"] for sample in samples]}, maps)

    def map_of(self, sample: Sample) -> np.ndarray:
        return self.file.maps(self.normalized([sample["image"]]))[0, 0]

    def normalized(self, images: list[Any]) -> np.ndarray:
        if not (isinstance(images[0], Uint8Array) and images[0].style):
            raise InputError("the images are not normalised; end `processes` with NormalizeImage")
        return normalize_all([one.values for one in images], images[0].style)
