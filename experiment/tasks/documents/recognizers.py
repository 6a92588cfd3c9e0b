"""The one way from text detection to text recognition."""

import os

from concern.config.resolve import absolute
from concern.errors import InputError
from experiment.tasks.recognition.opening import open_recognizer
from experiment.tasks.recognition.recognizer import Recognizer


def recognizer_for(
    model: "str | os.PathLike[str] | Recognizer | None",
    dictionary: str | os.PathLike[str] | None,
    device: str,
) -> "Recognizer | None":
    if dictionary is not None and not isinstance(model, str | os.PathLike):
        raise InputError(
            "--dictionary (`dictionary`) goes with --recognizer (`recognizer`); name the model too"
        )
    if model is None:
        return None
    if isinstance(model, Recognizer):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"`recognizer` is the path of a file or a run folder, not {type(model).__name__}")
    if not os.fspath(model):
        raise InputError("--recognizer (`recognizer`) is empty; name a model, or leave it out")
    file = None if dictionary is None else absolute(os.fspath(dictionary))
    return open_recognizer(os.fspath(model), file, device)
