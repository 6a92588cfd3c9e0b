"""Writing the JSON Lines of `labrig predict`. This needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from concern.errors import InputError, RunError
from concern.files import atomically, display_path, make_folder


@contextmanager
def writing_lines(
    file: Path | None, before_replacing: Callable[[], None] = lambda: None
) -> Iterator[Callable[[str], None]]:
    """Provide a function that writes a line to `file`, or to standard output if `file` is None.

    An existing file is replaced only if the block ends without an error. `before_replacing` is called just
    before the replacement.
    """
    if file is None:
        yield lambda line: print(line, end="")
        return
    require_jsonl_name(file)
    make_folder(file.parent, "--output")

    def write(line: str) -> None:
        with reporting_write_errors(file):
            # A file name that is not UTF-8 contains lone surrogates, which become valid JSON escapes.
            opened_file.write(line.encode(errors="backslashreplace"))

    # The `yield` is outside `reporting_write_errors`, since the user's code may raise OSError too.
    with ExitStack() as stack:
        with reporting_write_errors(file):
            opened_file = stack.enter_context(atomically(file))
        yield write
        with reporting_write_errors(file):
            opened_file.flush()
            before_replacing()
            stack.close()


def require_jsonl_name(file: Path) -> None:
    if file.suffix != ".jsonl" or file.is_dir():
        raise InputError(f"--output must name a file that ends in .jsonl, not `{file.name}`")


@contextmanager
def reporting_write_errors(file: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a RunError that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {display_path(file)}: {error.strerror or error}") from None
