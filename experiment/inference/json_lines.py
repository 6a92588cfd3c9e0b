"""Writing the JSON Lines of `labrig predict`. This needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from concern.errors import InputError, RunError
from concern.files import atomically, make_folder, shown


@contextmanager
def writing_lines(
    file: Path | None, before_replacing: Callable[[], None] = lambda: None
) -> Iterator[Callable[[str], None]]:
    """To standard output, or to a file. An earlier file is replaced only on success."""
    if file is None:
        yield lambda line: print(line, end="")
        return
    check_name(file)
    make_folder(file.parent, "--output")

    def write(line: str) -> None:
        with failing_to_write(file):
            # That is JSON's own escape for the lone surrogates of a file name that is not UTF-8.
            lines.write(line.encode(errors="backslashreplace"))

    # The `yield` is outside `failing_to_write`, since the user's code may raise OSError too.
    with ExitStack() as stack:
        with failing_to_write(file):
            lines = stack.enter_context(atomically(file))
        yield write
        with failing_to_write(file):
            lines.flush()
            before_replacing()
            stack.close()


def check_name(file: Path) -> None:
    if file.suffix != ".jsonl" or file.is_dir():
        raise InputError(f"--output must name a file that ends in .jsonl, not `{file.name}`")


@contextmanager
def failing_to_write(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {shown(file)}: {error.strerror or error}") from None
