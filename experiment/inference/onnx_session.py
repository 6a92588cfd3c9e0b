"""An ONNX file on the CPU, for the tasks that predict without torch."""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from concern.errors import InputError
from concern.extras import require
from concern.files import shown

FATAL_ONLY = 4  # ONNX Runtime's log level; its errors are raised too


class OnnxSession:
    """Threads may share one. Each call uses `threads`, by default as many as there are."""

    def __init__(self, path: Path, content: bytes | None = None, threads: int | None = None) -> None:
        if content is None and not path.is_file():
            raise InputError(f"there is no model {path}")
        runtime = require("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads or thread_count()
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

    def run(self, images: np.ndarray) -> np.ndarray:
        """For a graph from one batch of images to one output."""
        try:
            (output,) = self.session.run(None, {self.inputs[0].name: images})
        except Exception as error:
            height, width = images.shape[-2:]
            raise InputError(f"{shown(self.path)} fails on {width} × {height} pixels: {error}") from None
        return output

    @property
    def is_paddles(self) -> bool:
        """PaddleOCR's files carry no settings, but their converter signs the graph and keeps the name `x`."""
        about = self.session.get_modelmeta()
        is_signed = "paddle" in f"{about.producer_name} {about.graph_name}".lower()
        return is_signed and [one.name for one in self.inputs] == ["x"] and len(self.outputs) == 1

    @property
    def signature(self) -> str:
        return f"it maps {described(self.inputs)} to {described(self.outputs)}"


def thread_count() -> int:
    """As many as torch would take. ONNX Runtime's own default overlooks a container's limit."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else cv2.getNumberOfCPUs()


def is_fixed(side: Any) -> bool:
    return isinstance(side, int) and side > 0


def described(tensors: list[Any]) -> str:
    def shape(tensor: Any) -> str:
        return ", ".join(str(side) if is_fixed(side) else "?" for side in tensor.shape or ())

    return " and ".join(f"`{one.name}` ({shape(one)})" for one in tensors) or "nothing"
