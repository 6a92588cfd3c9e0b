"""Keeping apart the parts of one text file that training and validation take with the key `span`."""

import inspect
from pathlib import Path

from concern.code_origin import is_labrig_class
from concern.config.plan import Call
from concern.errors import InputError
from concern.files import display_path

WHOLE_FILE = (0, 1)


def require_separate_spans(trained: Call | None, scored: Call | None, name: str) -> None:
    """Raise an InputError if two calls make datasets of overlapping spans of one file.

    `trained` makes training data, and `scored` belongs to the validation or evaluation loader `name`.
    """
    if not (trained and scored and takes_span(trained) and takes_span(scored)):
        return
    file = Path(scored.arguments["file"])
    spans = [list(call.arguments.get("span", WHOLE_FILE)) for call in (trained, scored)]
    starts, ends = zip(*spans, strict=True)
    if max(starts) < min(ends) and file.samefile(trained.arguments["file"]):
        raise InputError(
            f"{name}: its `span` {spans[1]} of {display_path(file)} overlaps training's, {spans[0]}; give "
            "them separate ones, such as [0, 0.9] and [0.9, 1]. To score the training text itself, refer to "
            "the training dataset, as in `dataset: ^text`"
        )


def takes_span(call: Call) -> bool:
    """Return whether a call makes a built-in dataset, or a subclass, that reads a `span` of its `file`."""
    if not isinstance(call.arguments.get("file"), Path):
        return False
    classes = [cls for cls in getattr(call.component, "__mro__", ()) if is_labrig_class(cls)]
    return bool(classes) and all(
        "span" in inspect.signature(cls).parameters for cls in (call.component, classes[0])
    )
