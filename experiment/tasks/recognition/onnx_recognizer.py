"""Running labrig's export of a recogniser, without torch."""

import json

import numpy as np

from concern.errors import InputError
from concern.files import shown
from concern.imaging.lines import prepare_line
from experiment.inference.onnx_session import OnnxSession, thread_count
from experiment.tasks.recognition import KEY
from experiment.tasks.recognition.recognizer import Recognizer

FORMAT = 1


class OnnxRecognizer(Recognizer):
    def __init__(self, file: OnnxSession) -> None:
        try:
            facts = json.loads(file.metadata[KEY])
            if facts["format"] != FORMAT:
                raise InputError(f"{shown(file.path)} is from a newer labrig; upgrade to open it")
            super().__init__(facts["alphabet"], facts["height"], thread_count())
            given, made = file.inputs[0].shape[2], file.outputs[0].shape[2]
            is_whole = isinstance(self.alphabet, str) and (given, made) == (
                self.height,
                1 + len(self.alphabet),
            )
        except (json.JSONDecodeError, LookupError, TypeError, RecursionError):
            is_whole = False
        if not is_whole:
            raise InputError(f"the `{KEY}` in {shown(file.path)} is damaged; export the model again")
        self.file = file

    def log_probabilities(self, line: np.ndarray) -> np.ndarray:
        return self.file.run(prepare_line(line, self.height)[None, None])[0]
