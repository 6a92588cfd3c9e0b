"""Running a detector over image files and documents."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

from concern.errors import InputError
from data.files.pages import Page, pages_of
from experiment.run.console import progress_bar
from experiment.tasks.documents.outputs.folder import ResultFolder
from experiment.tasks.documents.predictor import Predictor


@dataclass
class Outcome:
    written: int = 0  # images and pages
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
        for load, _ in pairwise(chain(loads, [None])):
            assert load
            page, loading = load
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
