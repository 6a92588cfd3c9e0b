"""`labrig predict` for a text recogniser: the text of images that each show one line."""

import json
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from concern.config.resolve import absolute
from concern.errors import InputError, raise_together
from data.files.finding import find_images
from data.files.images import read_header, warn_if_dark
from data.files.pages import pages_of
from experiment.inference.json_lines import writing_lines
from experiment.inference.request import Request
from experiment.tasks.recognition.opening import open_recognizer, refuse_dictionary
from experiment.tasks.recognition.recognizer import Recognizer

log = logging.getLogger("labrig")

LINES_AT_ONCE = 32
TALLEST_LINE = (
    500  # pixels; an image that is higher than this, and than half its width, is more likely a page
)


def load_recognizer(request: Request, dictionary: Path | None, device: str) -> Recognizer:
    if request.config:
        from experiment.tasks.recognition.torch_recognizer import of_config

        refuse_dictionary(dictionary)
        return of_config(request.config, device)
    if idle := [*request.overrides, *(one.path[-1] for one in request.shorthands(lambda path: None))]:
        raise InputError(f"{request.model} is a recogniser, which has no settings; leave `{idle[0]}` out")
    return open_recognizer(request.model, dictionary, device)


def predict(request: Request) -> None:
    arguments = request.arguments
    if not request.inputs:
        raise InputError("name images of single lines after the recogniser, or a loader with --data")
    paths, failures = find_images(request.inputs), list[str]()
    dictionary = absolute(arguments.dictionary) if arguments.dictionary else None
    recognizer = load_recognizer(request, dictionary, arguments.device)
    lines = readable_lines(paths, recognizer, failures)
    with writing_lines(absolute(arguments.output) if arguments.output else None) as write:
        while some := dict(islice(lines, LINES_AT_ONCE)):
            for path, reading in zip(some, recognizer.read(list(some.values())), strict=True):
                write(json.dumps({"filename": str(path), **reading._asdict()}, ensure_ascii=False) + "\n")
    raise_together(f"{len(failures)} of {len(paths)} images could not be read:", failures)


def readable_lines(
    paths: list[Path], recognizer: Recognizer, failures: list[str]
) -> Iterator[tuple[Path, np.ndarray]]:
    """An image that cannot be read is noted in `failures`."""
    for path in paths:
        try:
            read_header(path)  # it refuses a PDF, and several pages
            line = pages_of(path)[0].read()
        except InputError as error:
            failures.append(str(error))
            continue
        warn_if_dark(line, path)
        if len(line) > max(TALLEST_LINE, line.shape[1] / 2):
            log.warning(
                f"{path} looks like a page, but is read as one line; "
                "for pages, run `labrig predict DETECTOR FILES --recognizer MODEL`"
            )
        elif doubt := recognizer.doubt_about(line):
            log.warning(f"{path} {doubt}")
        yield path, line
