"""Hashing the lists and arrays that a dataset has in memory, and the files that their items name."""

import enum
import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, is_dataclass
from datetime import date
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image

from concern.attributes import stored_attributes
from concern.code_origin import is_library_instance, is_user_class
from concern.digests import array_bytes
from concern.tensors import is_dense, raw_bytes
from data.fingerprints.files import DataFiles, common_folder
from data.fingerprints.fingerprint import MAX_KEYED_SAMPLES
from data.fingerprints.keys import Keys, as_keys, key_of, key_of_bytes, row_keys, scramble, spread

MAX_BYTES = 512 << 20  # Only a part of a larger array is read, since it may be mapped from a file.
MAX_ITEMS = 1_000_000  # Only a part of a longer list is read.
PARTIAL_BYTES, PARTIAL_ITEMS = 32 << 20, 20_000  # These limit the size of the part that is read.
MAX_DEPTH = 8  # Values that are nested more deeply are ignored.
MAX_NAME_LENGTH = 1024  # A string of this length or more is never treated as a path.
FILE_MARK = "file"  # This is hashed instead of the path of a file, whose contents are hashed separately.
FILE_MARK_KEY = key_of(FILE_MARK)
FILE_TRIALS = 32  # This many evenly spaced items of a list are tested, to see whether it has file paths.


@dataclass
class Column:
    """The hashes of the items of one list or array in a dataset.

    Attributes:
        keys: The hash of each item. It does not cover the files that the item names.
        is_content: Whether the items look like real sample data, rather than ids or class labels.
        is_partial: Whether `keys` covers only some of the items.
        paths: The files that the items name.
        path_rows: For each of `paths`, the index of the item that names it.
    """

    keys: Keys
    is_content: bool = False
    is_partial: bool = False
    paths: list[str] = field(default_factory=list)
    path_rows: list[int] = field(default_factory=list)

    def file_keys(self, files: DataFiles, with_names: bool) -> Keys:
        """Return, for each item, one hash of all the files that the item names, or 0 if it names none.

        `files` must have hashed those files already. With `with_names`, each file's path relative to the
        files' common folder is hashed too.
        """
        keys = as_keys(files.keys[path] for path in self.paths)
        if with_names:
            start = len(common_folder(self.paths))
            keys += as_keys(key_of(path[start:].replace(os.sep, "/")) for path in self.paths)
        sums = np.zeros(len(self.keys), np.uint64)
        np.add.at(sums, np.array(self.path_rows, np.int64), scramble(keys))
        return sums


class ColumnReader:
    """Hashes the items of a dataset's lists and arrays, and returns a Column of hashes for each.

    Args:
        files: Collects the files that the values name.
        folders: The folders in which a relative file name is looked for, before the working folder.
    """

    def __init__(self, files: DataFiles, folders: Sequence[str] = ()) -> None:
        """Prepare to hash lists and arrays. The files that they name, in `folders`, are added to `files`."""
        self.files = files
        self.folders = folders

    def read(self, values: Any) -> Column:
        """Return a Column with the hash of each item of a list, set, dict, array, tensor or pandas table.

        If there are very many items, only some evenly spaced ones are hashed.
        """
        if isinstance(values, Mapping):
            values = list(values.items())
        elif isinstance(values, Set):
            values = list(values)
        elif is_library_instance(values, "pandas", "DataFrame"):
            values = list(values.itertuples(index=False, name=None))
        elif is_library_instance(values, "pandas", "Series"):
            values = values.to_numpy()
        if is_numeric_array(values):
            return read_array(values)
        if isinstance(values, torch.Tensor):
            values = [values]
        is_partial = len(values) > MAX_ITEMS
        if is_partial:
            values = [values[index] for index in spread(len(values), PARTIAL_ITEMS)]
        column = self.read_items(values.tolist() if isinstance(values, np.ndarray) else values)
        column.is_partial = is_partial
        return column

    def read_items(self, items: Sequence[Any]) -> Column:
        """Return a Column with the hash of each Python value in a list, and the files that they name.

        Looking up a path is slow, so files are looked for only if a few trial items name some.
        """
        if all(type(item) is int and abs(item) < 1 << 63 for item in items):
            return Column(scramble(np.array(items, np.int64)))
        trial_items = [items[index] for index in spread(len(items), FILE_TRIALS)]
        trial_paths: list[str] = []
        for item in trial_items:
            self.plain(item, trial_paths)
        keys = []
        path_rows: list[int] = []
        paths: list[str] = []
        for row, item in enumerate(items):
            value = self.plain(item, paths if trial_paths else None)
            keys.append(FILE_MARK_KEY if value is FILE_MARK else key_of(value))
            while len(path_rows) < len(paths):
                path_rows.append(row)
        return Column(as_keys(keys), any(map(is_content, trial_items)), paths=paths, path_rows=path_rows)

    def plain(self, value: Any, paths: list[str] | None, depth: int = MAX_DEPTH) -> Any:
        """Convert any value to plain Python data, whose `repr` can be hashed alike on every machine.

        Unless `paths` is None, the path of an existing file is appended to it and replaced by FILE_MARK, so
        that moving the data changes no hash. Containers nested more than `depth` levels deep become None.
        """
        if isinstance(value, str | PurePath):
            text = str(value)
            if paths is not None and len(text) < MAX_NAME_LENGTH:
                if path := self.files.find(text, self.folders):
                    paths.append(path)
                    return FILE_MARK
                if os.path.isabs(text) and os.path.isdir(text):  # noqa: PTH112, PTH117
                    return "folder"
            return text
        if value is None or type(value) in (int, float, bool, bytes):
            return value
        if not depth:
            return None
        if isinstance(value, list | tuple):
            if set(map(type, value)) <= {int, float}:
                return list(value)
            return [self.plain(item, paths, depth - 1) for item in value]
        if isinstance(value, Mapping):
            return sorted(repr(self.plain(item, paths, depth - 1)) for item in value.items())
        if isinstance(value, Set):
            return sorted(repr(self.plain(item, paths, depth - 1)) for item in value)
        return self.plain(content_of(value), paths, depth - 1)


def content_of(value: Any) -> Any:
    """Return simple values to hash instead of an object such as a tensor, an image or a dataclass.

    A tensor, for example, gives its shape and a hash of its bytes. Return None for an object that is not
    data, such as a function.
    """
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        return value.tolist()
    if isinstance(value, torch.Tensor) and not is_dense(value):
        return None if value.is_meta else raw_bytes(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return (*value.shape, key_of_bytes(array_bytes(value)))
    if isinstance(value, Image.Image):
        # Decoding an image that is still in its file would keep its pixels in memory.
        return getattr(value, "filename", None) or (*value.size, key_of_bytes(value.tobytes()))
    if isinstance(value, enum.Enum | date | complex | range):
        return str(value)
    if is_record(value):
        return stored_attributes(value)
    return None


def is_record(value: Any) -> bool:
    """Return whether a value's attributes are data to hash in a dataset's fingerprint.

    That is true of a dataclass or an object of the user's class, unless it is callable, as a transform is.
    """
    return not callable(value) and (is_dataclass(value) or is_user_class(type(value)))


def is_content(item: Any) -> bool:
    """Return whether an item of a dataset's list looks like real sample data, rather than an id or a label.

    Only real data can identify a sample in another dataset. A sentence, a float or an array is real data. A
    single word (`0017`, `cat`), an integer, a path, a callable and None are not.
    """
    if isinstance(item, str):
        return len(item.split(maxsplit=1)) > 1
    return not (item is None or isinstance(item, int | np.integer | PurePath) or callable(item))


def some_rows(array: Any) -> Any:
    """Return evenly spaced rows of an array that is too large to hash whole."""
    return array[spread(len(array), min(PARTIAL_BYTES * len(array) // array.nbytes + 1, PARTIAL_ITEMS))]


def is_numeric_array(value: Any) -> bool:
    """Return whether a value is a dense tensor, or an array that holds neither texts nor Python objects."""
    if isinstance(value, torch.Tensor):
        return is_dense(value)
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OU"


def read_whole_array(array: np.ndarray | torch.Tensor) -> Column:
    """Return a Column with a single hash for a whole numeric array. Of a huge one, only some rows count."""
    is_partial = array.nbytes > MAX_BYTES
    key = key_of((*array.shape, content_of(some_rows(array) if is_partial else array)))
    return Column(as_keys([key]), is_partial=is_partial)


def read_array(array: np.ndarray | torch.Tensor) -> Column:
    """Return a Column with the hash of each row of a numeric array or dense tensor.

    If the array is huge, only some evenly spaced rows are hashed.
    """
    is_partial = array.nbytes > MAX_BYTES or len(array) > MAX_KEYED_SAMPLES
    if is_partial:
        array = some_rows(array)
    is_float = array.is_floating_point() if isinstance(array, torch.Tensor) else array.dtype.kind == "f"
    keys = row_keys(array_bytes(array).reshape(len(array), -1))
    return Column(keys, is_content=is_float or array.ndim > 1, is_partial=is_partial)
