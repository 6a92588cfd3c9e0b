"""Running a detector over image files and documents."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from concern.errors import InputError
from data.files.pages import Page, pages_of
from experiment.run.console import progress_bar
from experiment.tasks.documents.outputs.folder import ResultFolder
from experiment.tasks.documents.predictor import Predictor

Item = TypeVar("Item")


@dataclass
class Outcome:
    """What came of predicting on some files.

    Args:
        written: The number of images and pages whose results were written.
        has_pdf: Whether any of the files was a PDF.
        failures: The error of each file or page that could not be read.
    """

    written: int = 0
    has_pdf: bool = False
    failures: list[str] = field(default_factory=list)


def predict_files(predictor: Predictor, files: list[Path], results: ResultFolder) -> Outcome:
    """Write each page's results as soon as it is done.

    While the model has one page, a thread reads the next, and another writes the one before.
    """
    outcome = Outcome()
    with (
        results,
        ThreadPoolExecutor(1) as reader,
        ThreadPoolExecutor(1) as writer,
        progress_bar(len(files), "", "image") as bar,
    ):

        def all_pages() -> Iterator[Page]:
            for path in files:
                try:
                    pages = pages_of(path, predictor.orientation, predictor.dpi)
                except InputError as error:
                    outcome.failures.append(str(error))
                    bar.update()
                else:
                    bar.total = (bar.total or 0) + len(pages) - 1
                    outcome.has_pdf |= any(page.dpi for page in pages)
                    yield from pages

        loads = ((page, reader.submit(page.read)) for page in all_pages())
        writing = None
        for page, loading in one_ahead(loads):
            bar.update()
            try:
                image = loading.result()
                regions = predictor.find_on(page, image)
            except InputError as error:
                outcome.failures.append(str(error))
                continue
            if writing:
                writing.result()
            writing = writer.submit(results.write, page, image, regions)
            outcome.written += 1
        if writing:
            writing.result()
    return outcome


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Yield each item only once the next has been taken, so that the work of making the next has begun."""
    waiting: list[Item] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting
