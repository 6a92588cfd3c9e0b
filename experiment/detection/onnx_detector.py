"""Running a detector's ONNX file, without torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from concern.errors import InputError
from concern.extras import require
from concern.files import shown
from concern.imaging.pixels import normalize_all
from concern.imaging.uint8_array import Uint8Array
from concern.roles import Process, Sample
from data.detection.augmenters import STRIDE
from data.detection.sample import MakeICDARData
from experiment.detection.detector import Detector

FATAL_ONLY = 4  # ONNX Runtime's log level; its errors are raised too


class OnnxFile:
    """A graph from one input to one output, on the CPU. Threads may share it."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        if content is None and not path.is_file():
            raise InputError(f"there is no model {path}")
        runtime = require("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = thread_count()
        options.enable_mem_pattern = False  # it is planned and kept for each size of image
        # Spinning threads would keep the cores from decoding and tracing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self.session = runtime.InferenceSession(
                content or path.read_bytes(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # its errors have no common base
            raise InputError(f"cannot run {shown(path)} as ONNX: {error}") from None
        self.path = path
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        self.inputs, self.outputs = self.session.get_inputs(), self.session.get_outputs()

    def maps(self, images: np.ndarray) -> np.ndarray:
        """For normalised images of any size, as (batch, 3, height, width)."""
        height, width = images.shape[-2:]
        if height % STRIDE or width % STRIDE:
            images = np.pad(images, [(0, 0), (0, 0), (0, -height % STRIDE), (0, -width % STRIDE)])
        try:
            (maps,) = self.session.run(None, {self.inputs[0].name: images})
        except Exception as error:
            raise InputError(f"{shown(self.path)} fails on {width} × {height} pixels: {error}") from None
        return maps[..., :height, :width]


def thread_count() -> int:
    """As many as torch would take. ONNX Runtime's own default overlooks a container's limit."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else cv2.getNumberOfCPUs()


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
