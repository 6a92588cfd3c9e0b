"""Choosing the kind of recogniser for what the user names. Torch is imported only for those that need it."""

from pathlib import Path

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.extras import explaining_torch
from concern.files import shown
from experiment.catalogue import is_experiment
from experiment.inference.marks import refuse_program
from experiment.inference.onnx_session import OnnxSession
from experiment.tasks.recognition import KEY
from experiment.tasks.recognition.onnx_recognizer import OnnxRecognizer
from experiment.tasks.recognition.paddle import PaddleRecognizer, is_paddle_recognizer
from experiment.tasks.recognition.recognizer import Recognizer


def open_recognizer(model: str, dictionary: Path | None = None, device: str = "auto") -> Recognizer:
    """`model` is an ONNX file, a checkpoint, a run folder or an experiment."""
    if not is_experiment(model):
        path = absolute(model)
        if path.suffix.lower() == ".onnx":
            return open_onnx(path, dictionary)
        if not path.exists():
            raise InputError(f"there is no model {path}")
        refuse_program(path)
    refuse_dictionary(dictionary)
    with explaining_torch(f"{model} is not an ONNX file, so it"):
        from experiment.tasks.recognition.torch_recognizer import open_with_torch

    return open_with_torch(model, device)


def open_onnx(path: Path, dictionary: Path | None = None) -> Recognizer:
    file = OnnxSession(path, threads=1)  # a line is too small to share out, so each thread reads its own
    if KEY in file.metadata:
        refuse_dictionary(dictionary)
        return OnnxRecognizer(file)
    if is_paddle_recognizer(file):
        return PaddleRecognizer(file, dictionary)
    raise InputError(
        f"{shown(path)} is neither labrig's export of a text recogniser nor a PaddleOCR recogniser: "
        f"{file.signature}. Name a file from `labrig export`, or one such as ch_PP-OCRv4_rec_infer.onnx"
    )


def is_paddle_file(path: Path) -> bool:
    try:
        return is_paddle_recognizer(OnnxSession(path, threads=1))
    except InputError:  # whoever opens the file says what is wrong with it
        return False


def refuse_dictionary(dictionary: Path | None) -> None:
    if dictionary:
        raise InputError(
            "--dictionary (`dictionary`) is for PaddleOCR's recognisers; labrig's hold their own alphabet"
        )
