"""Writing records as JSON Lines, with their large arrays in `.npy` files beside them."""

import io
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from concern.file_names import UniqueNames
from concern.files import locking, reporting_write_errors
from concern.folders import require_replaceable, staging_folder, swap_in_folder
from concern.nested import KeyPath
from experiment.inference.json_lines import require_jsonl_name, writing_lines
from experiment.inference.names import name_for_path
from experiment.inference.records import to_plain

log = logging.getLogger("labrig")

MAX_INLINE_ARRAY_SIZE = 4096  # More numbers than this would be slow to write and to read as text.


class RecordEncoder:
    """Turns records, which are dicts with one sample's results, into lines of JSON.

    Args:
        folder: Where large arrays are saved as `.npy` files. Without a folder, all arrays stay in the lines.
        folder_name: The folder's name in the lines. It is the final name, since `folder` is temporary.
    """

    def __init__(self, folder: Path | None = None, folder_name: str = "") -> None:
        """Prepare to write results as JSON lines. Large arrays go to `.npy` files in `folder`, if given.

        `folder_name` is that folder's final name, by which the lines refer to the files.
        """
        self.folder = folder
        self.folder_name = folder_name
        self.line_count = 0
        self.has_warned = False

    def line(self, record: Mapping[str, Any]) -> str:
        """Return a record as the next line of JSON, including the line break."""
        text = json.dumps(self.encode(to_plain(record), (), UniqueNames()), ensure_ascii=False)
        self.line_count += 1
        return text + "\n"

    def encode(self, value: Any, path: KeyPath, file_names: UniqueNames) -> Any:
        """Return a JSON-compatible form of the value at the key `path` of a record.

        A large array is saved to a `.npy` file and replaced by a reference to it. `file_names` keeps the
        names of those files unique. NaN and infinity become None, with one warning.
        """
        if isinstance(value, np.ndarray):
            if self.folder and value.size > MAX_INLINE_ARRAY_SIZE:
                name = file_names(f"{self.line_count}_{name_for_path(path, 'output')}", ".npy")
                content = io.BytesIO()  # Writing to a file itself, NumPy would not say why a write failed.
                np.save(content, value)
                with reporting_write_errors(Path(self.folder_name, name)):
                    (self.folder / name).write_bytes(content.getbuffer())
                return {"npy": f"{self.folder_name}/{name}", "shape": value.shape, "dtype": value.dtype.name}
            return (
                value.tolist() if np.isfinite(value).all() else self.encode(value.tolist(), path, file_names)
            )
        if isinstance(value, dict):
            return {key: self.encode(part, (*path, key), file_names) for key, part in value.items()}
        if isinstance(value, list):
            return [self.encode(part, (*path, index), file_names) for index, part in enumerate(value)]
        if isinstance(value, float) and not math.isfinite(value):
            if not self.has_warned:
                log.warning(
                    f"sample {self.line_count} has the value {value}; JSON has no such, so all are null"
                )
            self.has_warned = True
            return None
        return value


def arrays_folder(file: Path) -> Path:
    """Return the folder that holds the large arrays of a JSON Lines file."""
    return file.with_name(f"{file.stem}_arrays")


@contextmanager
def writing_records(file: Path | None) -> Iterator[Callable[[Mapping[str, Any]], object]]:
    """Provide a function that writes a dict as a line of JSON to `file`, or to standard output for None.

    Large arrays go into a folder next to the file. An existing file and its arrays are replaced only if the
    block ends without an error.
    """
    if file is None:
        encoder = RecordEncoder()
        with writing_lines(None) as write_line:
            yield lambda record: write_line(encoder.line(record))
        return
    require_jsonl_name(file)
    arrays = arrays_folder(file)
    require_replaceable(arrays, "--output", is_saved_array)

    def move_with_arrays(new_file: Path, _: Path) -> None:
        with locking(file.parent):
            require_replaceable(arrays, "--output", is_saved_array)
            if arrays.exists():
                # If the process is killed here, no old lines must point to new arrays.
                file.unlink(missing_ok=True)
            swap_in_folder(new_arrays, arrays)
            new_file.replace(file)
            with suppress(OSError):
                arrays.rmdir()  # This removes the folder only if it is empty.

    with (
        staging_folder(arrays, "--output") as new_arrays,
        writing_lines(file, move_with_arrays) as write_line,
    ):
        encoder = RecordEncoder(new_arrays, arrays.name)
        yield lambda record: write_line(encoder.line(record))


def is_saved_array(file: Path) -> bool:
    """Return whether a file is named as RecordEncoder names its arrays, such as `12_output.npy`."""
    return file.suffix == ".npy" and file.name.partition("_")[0].isdecimal()
