"""Running a recogniser that labrig exported, without torch."""

import numpy as np

from concern.imaging.lines import prepare_line
from experiment.inference.exported import ExportedFile
from experiment.inference.onnx_session import is_fixed, thread_count
from experiment.tasks.recognition import RECOGNIZER_ENTRY
from experiment.tasks.recognition.recognizer import Recognizer

RECOGNIZER_FORMAT = 1


class OnnxRecognizer(Recognizer):
    """A recogniser in an ONNX file.

    The constructor raises InputError if the metadata does not suit the graph.
    """

    def __init__(self, export: ExportedFile) -> None:
        settings = export.json_entry(RECOGNIZER_ENTRY) or {}
        if settings.get("format", RECOGNIZER_FORMAT) != RECOGNIZER_FORMAT:
            raise export.newer_error()
        # A line is too small to share out, so each thread reads its own.
        self.session = export.session(threads=1)
        alphabet, height = settings.get("alphabet"), settings.get("height")
        if not (isinstance(alphabet, str) and isinstance(height, int) and self.suits_graph(alphabet, height)):
            raise export.damage_error(RECOGNIZER_ENTRY)
        super().__init__(alphabet, height, thread_count())

    def suits_graph(self, alphabet: str, height: int) -> bool:
        """Return whether the graph takes lines of this height, and has the blank and each character."""
        input_shape, output_shape = self.session.inputs[0].shape, self.session.outputs[0].shape
        if (len(input_shape), len(output_shape)) != (4, 3) or input_shape[2] != height:
            return False
        return output_shape[2] == 1 + len(alphabet) or not is_fixed(output_shape[2])

    def log_probabilities(self, line: np.ndarray) -> np.ndarray:
        return self.session.run_images(prepare_line(line, self.height)[None, None])[0]
