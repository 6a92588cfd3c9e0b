"""Writing the JSON Lines of `labrig predict`. This needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from concern.errors import InputError
from concern.files import atomically, make_folder
from concern.stdio import print_result


@contextmanager
def writing_lines(
    file: Path | None, move: Callable[[Path, Path], object] = Path.replace
) -> Iterator[Callable[[str], object]]:
    """Provide a function that writes a line to `file`, or to standard output if `file` is None.

    An existing file is replaced only if the block ends without an error. `move` is as in `atomically`.
    """
    if file is None:
        yield lambda line: print_result(line, end="")
        return
    require_jsonl_name(file)
    make_folder(file.parent, "--output")
    with atomically(file, move) as opened_file:
        # A file name that is not UTF-8 contains lone surrogates, which become valid JSON escapes.
        yield lambda line: opened_file.write(line.encode(errors="backslashreplace"))


def require_jsonl_name(file: Path) -> None:
    if file.suffix != ".jsonl" or file.is_dir():
        raise InputError(f"--output must name a file that ends in .jsonl, not `{file.name}`")
