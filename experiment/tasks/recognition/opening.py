"""Opening a text recogniser from any kind of model file. torch is imported only if the file needs it."""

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
    """Load the text recogniser from a labrig model or a PaddleOCR ONNX file.

    `dictionary` is the file that lists the characters of a PaddleOCR recogniser.
    """
    export = None if source.is_experiment else source.onnx
    if export and export.task_name != TASK_NAME:
        # One line is too small for intra-op parallelism, so several lines are read in parallel instead.
        session = export.session(threads=1)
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
    if representer := export.facts.get("representer"):
        raise NeedsExperiment(export.path, f"its output is decoded by {representer}")
    return OnnxRecognizer(export)
