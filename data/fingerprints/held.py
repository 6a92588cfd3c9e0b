"""Searching a dataset's attributes for the data, the files and the inner datasets to fingerprint."""

import array
import io
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from concern.attributes import stored_attributes
from concern.code_origin import is_labrig_class, is_library_instance, is_user_class
from data.fingerprints.columns import MAX_DEPTH, MAX_NAME_LENGTH, is_record
from data.loading.hugging_face import is_hugging_face_instance

# A shorter list is treated as settings, such as a mean colour, unless it has an item for each sample.
FEW_VALUES = 16

# For each dataset, by its id, these are the attributes that were empty when the dataset was first seen.
empty_attributes: dict[int, set[str]] = {}


class HeldValues:
    """The values in a dataset's attributes, grouped by how its fingerprint treats them.

    Transforms and random generators are left out.

    Attributes:
        columns: The lists and arrays that have an item for each sample.
        bulk: The other long lists, arrays and dicts.
        datasets: The inner datasets.
        files, folders: The existing paths that are named outside of `columns` and `bulk`.
        settings: The remaining numbers, strings and small arrays.
    """

    def __init__(self, samples: int | None) -> None:
        """Prepare to classify a dataset's values. `samples` is its length, or None if it is iterable."""
        self.samples = samples
        self.columns: list[Any] = []
        self.bulk: list[Any] = []
        self.datasets: list[Any] = []
        self.files: list[str] = []
        self.folders: list[str] = []
        self.settings: list[Any] = []
        self.visited: dict[int, Any] = {}

    def add_all(self, values: Iterable[Any], depth: int = MAX_DEPTH) -> None:
        """Classify each of these values of a dataset, searching inside them down to `depth` levels."""
        for value in values:
            self.add(value, depth)

    def add(self, value: Any, depth: int = MAX_DEPTH) -> None:
        """Classify one of a dataset's values for its fingerprint: as data, a path, a dataset or a setting.

        Containers and objects are searched down to `depth` levels, each only once.
        """
        if isinstance(value, str | PurePath):
            self.add_text(str(value))
        elif value is None or isinstance(value, int | float | np.generic):
            self.settings.append(value.item() if isinstance(value, np.generic) else value)
        elif depth and id(value) not in self.visited:
            self.visited[id(value)] = value
            self.add_object(value, depth)

    def add_object(self, value: Any, depth: int) -> None:
        """Classify a dataset's value that is not a number or a string, such as an array or an open file.

        Its members are searched down to `depth` levels. An object that is not data is ignored.
        """
        if isinstance(value, bytes | bytearray | array.array):
            value = np.asarray(memoryview(value))
        if is_dataset(value):
            self.datasets.append(value)
        elif is_table(value):
            self.add_table(value)
        elif isinstance(value, io.IOBase):
            self.add(getattr(value, "name", None), depth - 1)
        elif isinstance(value, Mapping | Set | Sequence) and not callable(value):
            self.add_container(value, depth)
        elif is_record(value):
            self.add_all(stored_attributes(value).values(), depth - 1)

    def add_table(self, table: Any) -> None:
        """Classify a dataset's array, tensor or pandas table as per-sample data, other data or a setting."""
        size = int(np.prod(table.shape))
        if size and table.ndim and len(table) == self.samples:
            self.columns.append(table)
        elif size >= FEW_VALUES:
            self.bulk.append(table)
        else:
            self.settings.append(table)

    def add_container(self, container: Any, depth: int) -> None:
        """Classify a dataset's long list, set or dict as data, which is per-sample if its length matches.

        If the container is short or contains datasets, its items are classified one by one instead.
        """
        has_all_samples = bool(container) and len(container) == self.samples
        items = container.values() if isinstance(container, Mapping) else container
        is_long = has_all_samples or len(container) >= FEW_VALUES
        if not is_long or is_dataset(next(iter(items))):
            self.add_all(items, depth - 1)
        elif has_all_samples and isinstance(container, Sequence):
            self.columns.append(container)
        else:
            self.bulk.append(container)

    def add_text(self, text: str) -> None:
        """Classify a dataset's string as a corpus (if it is long), a file, a folder or a setting."""
        if len(text) >= MAX_NAME_LENGTH:
            self.bulk.append([text])
        elif os.path.isfile(text):  # noqa: PTH113 - Path's method raises an error for an overlong name.
            self.files.append(os.path.abspath(text))  # noqa: PTH100
        elif os.path.isdir(text):  # noqa: PTH112
            self.folders.append(os.path.abspath(text))  # noqa: PTH100
        else:
            self.settings.append(text)

    @property
    def data_folders(self) -> list[str]:
        """The folders that the dataset names, except for the working folder and the folders above it."""
        return [folder for folder in dict.fromkeys(self.folders) if not Path.cwd().is_relative_to(folder)]


def data_attributes(dataset: Any) -> dict[str, Any]:
    """Return the attributes to fingerprint: all but those that were empty when the dataset was first seen.

    The empty ones are assumed to be caches. A run fills them, which must not change the fingerprint if a
    notebook gives the same dataset object to a second run.
    """
    attributes = stored_attributes(dataset)
    empty_names = empty_attributes.get(id(dataset))
    if empty_names is None:
        empty_names = {name for name, value in attributes.items() if is_empty(value)}
        with suppress(TypeError):  # An object with `__slots__` may not allow a weak reference.
            weakref.finalize(dataset, empty_attributes.pop, id(dataset), None)
            empty_attributes[id(dataset)] = empty_names
    return {name: value for name, value in attributes.items() if name not in empty_names}


def is_empty(value: Any) -> bool:
    """Return whether a value is an empty dict or set, or a list with nothing but None."""
    if isinstance(value, list):
        return all(item is None for item in value)
    return isinstance(value, dict | set) and not value


def is_table(value: Any) -> bool:
    """Return whether a value is an array, a tensor, or a DataFrame or Series of pandas."""
    if isinstance(value, torch.Tensor):
        return not value.is_nested
    is_from_pandas = any(is_library_instance(value, "pandas", name) for name in ("DataFrame", "Series"))
    return is_from_pandas or isinstance(value, np.ndarray)


def is_dataset(value: Any) -> bool:
    """Return whether a value is a torch or Hugging Face dataset, or a map-style one of the user or labrig."""
    if isinstance(value, torch.utils.data.Dataset):
        return True
    if is_hugging_face_instance(value, "Dataset", "IterableDataset"):
        return True
    cls = type(value)
    has_indices = hasattr(cls, "__getitem__") and hasattr(cls, "__len__")
    if not has_indices or callable(value) or isinstance(value, Mapping | list | tuple):
        return False
    return is_user_class(cls) or is_labrig_class(cls)
