"""PaddleOCR's CTC recognisers as ONNX files, with the settings that RapidOCR 1.4 runs them with."""

import math
from pathlib import Path

import cv2
import numpy as np

from concern.errors import InputError
from concern.files import shown
from concern.imaging.lines import WIDEST_LINE
from experiment.inference.onnx_session import OnnxSession, is_fixed, thread_count
from experiment.tasks.recognition.recognizer import Recognizer

HEIGHT = 48  # since PP-OCRv3; the files before it state their own
NARROWEST = 320  # they are trained on lines that are padded to this
LEAST_PROBABILITY = 1e-30
LARGEST_DICTIONARY = 16 << 20


def is_paddle_recognizer(file: OnnxSession) -> bool:
    if not file.is_paddles:
        return False
    image, result = file.inputs[0].shape, file.outputs[0].shape
    return len(image) == 4 and image[1] == 3 and len(result) == 3


class PaddleRecognizer(Recognizer):
    def __init__(self, file: OnnxSession, dictionary: Path | None) -> None:
        height, width = file.inputs[0].shape[2:]
        if is_fixed(width):
            raise InputError(
                f"{shown(file.path)} takes lines of one width only; convert it with a free width"
            )
        height = height if is_fixed(height) else HEIGHT
        classes = file.run(np.zeros((1, 3, height, NARROWEST), np.float32)).shape[2]
        super().__init__(alphabet_of(file, dictionary, classes - 1), height, thread_count())
        self.file = file

    def log_probabilities(self, line: np.ndarray) -> np.ndarray:
        """The input is BGR from −1 to 1, with zeros after a short line."""
        width = min(math.ceil(self.height * line.shape[1] / line.shape[0]), WIDEST_LINE)
        pixels = cv2.dnn.blobFromImage(line, 1 / 127.5, (width, self.height), (127.5,) * 3)
        (probabilities,) = self.file.run(np.pad(pixels, [(0, 0)] * 3 + [(0, max(NARROWEST - width, 0))]))
        return np.log(probabilities + LEAST_PROBABILITY)


def alphabet_of(file: OnnxSession, dictionary: Path | None, count: int) -> list[str]:
    """A dictionary has a character on each line. Most models add the space after those."""
    if dictionary:
        source, text = shown(dictionary), read_dictionary(dictionary)
    elif not (text := file.metadata.get("character", "")):
        raise InputError(
            f"{shown(file.path)} does not hold its alphabet; name the dictionary that it was trained with, "
            "such as ppocr_keys_v1.txt, with --dictionary (`dictionary`)"
        )
    else:
        source = "its metadata `character`"
    listed = text.replace("\r\n", "\n").removesuffix("\n").split("\n")  # other line breaks may be characters
    if count not in (len(listed), len(listed) + 1):
        raise InputError(
            f"{shown(file.path)} tells {count} characters apart, but {source} lists {len(listed)}; "
            "name the dictionary that it was trained with, with --dictionary (`dictionary`)"
        )
    return [*listed, " "][:count]


def read_dictionary(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_DICTIONARY:
            raise InputError(f"{shown(path)} passes a dictionary's limit of {LARGEST_DICTIONARY >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the dictionary {shown(path)}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"the dictionary {shown(path)} is not UTF-8 text; save it as that") from None
