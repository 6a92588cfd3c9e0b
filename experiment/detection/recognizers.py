"""The one way from text detection to text recognition, which may have been deleted."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from concern.config.resolve import absolute
from concern.errors import InputError

if TYPE_CHECKING:
    from experiment.recognition.recognizer import Recognizer

PACKAGES = ("experiment.recognition", "structure.recognition")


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
    if missing := [name for name in PACKAGES if not getattr(find_spec(name), "origin", None)]:
        raise InputError(
            f"--recognizer (`recognizer`) needs text recognition, but this copy of labrig has no "
            f"{missing[0].replace('.', '/')}/; restore that folder, or find the regions without their text"
        )
    from experiment.recognition.opening import open_recognizer
    from experiment.recognition.recognizer import Recognizer

    if isinstance(model, Recognizer):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"`recognizer` is the path of a file or a run folder, not {type(model).__name__}")
    if not os.fspath(model):
        raise InputError("--recognizer (`recognizer`) is empty; name a model, or leave it out")
    file = None if dictionary is None else absolute(os.fspath(dictionary))
    return open_recognizer(os.fspath(model), file, device)
