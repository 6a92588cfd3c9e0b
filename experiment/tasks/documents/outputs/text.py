"""Plain text in reading order, with a file for each document."""

from pathlib import Path

from concern.files import atomically
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.layout import lines_of
from experiment.tasks.documents.outputs.writer import PageResult, Writer


class TextWriter(Writer):
    """Writes each line of a page as a line of text, and starts each page after the first with a form feed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.document = ""
        self.page_number = 1

    def write(self, result: PageResult) -> None:
        if result.document != self.document:
            self.open_files.close()
            self.file = self.open_files.enter_context(atomically(self.folder / f"res_{result.document}.txt"))
            self.document = result.document
            self.page_number = 1
        # A page that could not be read gets its form feed too, so that the others keep their numbers.
        number = result.page.number or 1
        self.file.write(b"\f" * (number - self.page_number))
        self.page_number = number
        for line in lines_of(result):
            texts = [printable(region.text) for region in line]
            if text := " ".join(text for text in texts if text):
                self.file.write(f"{text}\n".encode())
