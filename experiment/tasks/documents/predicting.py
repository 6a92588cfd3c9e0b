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
    """A summary of predicting on a list of files.

    Args:
        written: The number of images and pages whose results were written.
        has_pdf: Whether any of the files was a PDF.
        failures: The error of each file or page that could not be read.
    """

    written: int = 0
    has_pdf: bool = False
    failures: list[str] = field(default_factory=list)


def predict_files(predictor: Predictor, files: list[Path], results: ResultFolder) -> Outcome:
    """Run the predictor on every page of the files, and write each page's results as soon as it is done.

    While the model runs on one page, one thread reads the next page, and another writes the previous page's
    results. Unreadable files and pages are listed in the returned Outcome.
    """
    outcome = Outcome()
    with (
        results,
        ThreadPoolExecutor(1) as reader,
        ThreadPoolExecutor(1) as writer,
        progress_bar(len(files), "", "image") as bar,
    ):

        def all_pages() -> Iterator[Page]:
            """Yield the pages of all files, recording the files that cannot be opened."""
            for path in files:
                try:
                    pages = pages_of(path, predictor.orientation, predictor.dpi)
                except InputError as error:
                    outcome.failures.append(str(error))
                    bar.update()
                else:
                    bar.total = (bar.total or 0) + len(pages) - 1  # The bar counted this file as one page.
                    outcome.has_pdf |= any(page.dpi for page in pages)
                    yield from pages

        loads = ((page, reader.submit(page.read)) for page in all_pages())
        writing = None
        for page, loading in prefetch_one(loads):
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


def prefetch_one(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items in order, always fetching one item ahead.

    If fetching an item starts background work, such as reading a page, that work overlaps with the caller's
    work on the previous item.
    """
    waiting: list[Item] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting
