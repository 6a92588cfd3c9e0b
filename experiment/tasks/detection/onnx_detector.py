"""Running a detector's ONNX file without torch."""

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
from experiment.tasks.detection.detector import Detector, Size


def probability_maps(session: OnnxSession, images: np.ndarray) -> np.ndarray:
    """Run an ONNX detector on normalised images (batch, 3, height, width), and return its probability maps.

    The graph needs sides that are multiples of STRIDE, so the images are padded, and the maps are cropped
    back to (batch, 1, height, width).
    """
    height, width = images.shape[-2:]
    if height % STRIDE or width % STRIDE:
        images = np.pad(images, [(0, 0), (0, 0), (0, -height % STRIDE), (0, -width % STRIDE)])
    return session.run_images(images)[..., :height, :width]


class OnnxDetector(Detector):
    """A text detector that runs an ONNX file without torch. Its processes and representer are built in."""

    def __init__(self, session: OnnxSession, processes: Sequence[Process], representer: Any) -> None:
        # MakeICDARData only rearranges labels, and after NormalizeImage it would be given a torch tensor.
        super().__init__(
            [process for process in processes if not isinstance(process, MakeICDARData)], representer
        )
        self.session = session

    def prepare(self, image: np.ndarray, size: Size | None = None, name: str = "") -> Sample:
        return {"shape": image.shape[:2]} | super().prepare(image, size, name)

    def run(self, samples: list[Sample]) -> Any:
        maps = probability_maps(self.session, self.normalize([sample["image"] for sample in samples]))
        return self.representer.represent({"shape": [sample["shape"] for sample in samples]}, maps)

    def map_of(self, sample: Sample) -> np.ndarray:
        return probability_maps(self.session, self.normalize([sample["image"]]))[0, 0]

    def normalize(self, images: list[Any]) -> np.ndarray:
        """Return the preprocessed images as one normalised float batch for the ONNX graph.

        NormalizeImage leaves the pixels as 8-bit values, and only attaches the `style` of normalisation,
        which is applied here.
        """
        if not (isinstance(images[0], Uint8Array) and images[0].style):
            raise InputError("the images are not normalised; end `processes` with NormalizeImage")
        return normalize_all([image.values for image in images], images[0].style)
