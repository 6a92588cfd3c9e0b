"""Choosing the kind of recogniser for a source. Only the kinds that need torch import it."""

from pathlib import Path

from concern.errors import InputError
from concern.files import display_path
from experiment.inference.opening import ModelSource
from experiment.inference.stored_config import NeedsExperiment
from experiment.tasks.recognition import TASK_NAME
from experiment.tasks.recognition.onnx_recognizer import OnnxRecognizer
from experiment.tasks.recognition.paddle import PaddleRecognizer, is_paddle_recognizer
from experiment.tasks.recognition.recognizer import Recognizer


def open_recognizer(source: ModelSource, dictionary: Path | None = None, device: str = "auto") -> Recognizer:
    """Return the recogniser in a source. `dictionary` lists the characters of one of PaddleOCR's."""
    export = None if source.is_experiment else source.onnx
    if export and export.task_name != TASK_NAME:
        session = export.session(threads=1)  # A line is too small to share out, so each thread reads its own.
        if is_paddle_recognizer(session):
            return PaddleRecognizer(export, dictionary)
        raise InputError(
            f"{display_path(export.path)} is neither labrig's export of a text recogniser nor a PaddleOCR "
            f"recogniser: {session.signature}. Name a file from `labrig export`, or one such as "
            "ch_PP-OCRv4_rec_infer.onnx"
        )
    if dictionary:
        raise InputError(
            "--dictionary (`dictionary`) is for PaddleOCR's recognisers; labrig's hold their own alphabet"
        )
    if export is None:
        from experiment.tasks.recognition.torch_recognizer import open_torch_recognizer

        return open_torch_recognizer(source, device)
    if processes := export.facts.get("processes"):
        raise NeedsExperiment(export.path, f"its lines must pass through {processes}")
    return OnnxRecognizer(export)
