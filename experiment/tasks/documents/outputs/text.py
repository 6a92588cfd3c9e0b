"""Plain text in reading order, with a file for each document."""

from concern.files import atomically
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.layout import lines_of
from experiment.tasks.documents.outputs.writer import PageResult, Writer


class TextWriter(Writer):
    document = ""

    def write(self, result: PageResult) -> None:
        if result.document != self.document:
            self.open_files.close()
            self.file = self.open_files.enter_context(atomically(self.folder / f"res_{result.document}.txt"))
            self.document, self.page = result.document, 1
        # A page that could not be read gets its form feed too, so that the others keep their numbers.
        number = result.page.number or 1
        self.file.write(b"\f" * (number - self.page))
        self.page = number
        for line in lines_of(result):
            if text := " ".join(filter(None, (printable(one.text) for one in line))):
                self.file.write(f"{text}\n".encode())
