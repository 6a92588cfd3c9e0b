"""Choosing the kind of detector for what the user names. Torch is imported only for those that need it."""

import logging

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.extras import explaining_torch
from concern.files import shown
from experiment.catalogue import is_experiment
from experiment.inference.marks import refuse_program
from experiment.tasks.detection.detector import Detector
from experiment.tasks.detection.onnx_detector import OnnxDetector, OnnxFile
from experiment.tasks.detection.paddle import PaddleDetector, is_paddle_detector
from experiment.tasks.detection.spec import Changes, build_spec, spec_in, without_builder

log = logging.getLogger("labrig")


def open_detector(model: str, changes: Changes, device: str = "auto") -> Detector:
    """`model` is an exported file, a checkpoint, a run folder or an experiment."""
    if not is_experiment(model):
        path = absolute(model)
        if path.suffix.lower() == ".onnx":
            if device not in ("auto", "cpu"):
                log.warning(f"an ONNX file runs on the CPU, not on `{device}`")
            return open_onnx(OnnxFile(path), changes)
        if not path.exists():
            raise InputError(f"there is no model {path}")
        refuse_program(path)
    with explaining_torch(f"{model} is not an ONNX file, so it"):
        from experiment.tasks.detection.torch_detector import open_with_torch

    return open_with_torch(model, changes, device).speed_up()


def open_onnx(file: OnnxFile, changes: Changes) -> OnnxDetector:
    if spec := spec_in(file.metadata, file.path):
        parts, _ = build_spec(without_builder(spec), changes, file.path)
        return OnnxDetector(file, parts.processes, parts.structure.representer)
    if is_paddle_detector(file):
        return PaddleDetector(file, changes)
    raise InputError(
        f"{shown(file.path)} is neither labrig's export of a text detector nor a PaddleOCR detector: "
        f"{file.signature}, and does not say how to prepare "
        "an image. Name a file from `labrig export`, or one such as ch_PP-OCRv4_det_infer.onnx"
    )
