"""Putting one fingerprint together from all that has been found of a dataset."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from data.fingerprints.columns import Column, ColumnReader, is_numeric_array, read_whole_array
from data.fingerprints.companions import files_like_opened
from data.fingerprints.files import DataFiles, files_below
from data.fingerprints.fingerprint import MAX_KEYED_SAMPLES, Fingerprint
from data.fingerprints.held import HeldValues
from data.fingerprints.keys import Keys, as_keys, join_columns, key_of, key_of_bytes, key_of_set, scramble
from data.fingerprints.probing import Probe


class Parts:
    """The hashed parts of a dataset with this many `samples`, or with None for a stream.

    Attributes:
        columns: The lists and arrays that have an item for each sample.
        bulk: The other lists, arrays and groups of files. The order of their keys does not count.
        inner: The fingerprints of the datasets inside this one.
        loaded: The key of each sample that was loaded, by its index.
        has_random_values: Whether those keys leave out a value that changes with each load.
        other_keys: The keys of anything else that counts.
        names_count: Whether files' names are data too, as when a user's class takes its labels from them.
    """

    def __init__(self, samples: int | None, files: DataFiles) -> None:
        self.samples = samples
        self.files = files
        self.columns: list[Column] = []
        self.bulk: list[Column] = []
        self.inner: list[Fingerprint] = []
        self.loaded: dict[int, int] = {}
        self.has_random_values = False
        self.other_keys: list[int] = []
        self.names_count = False

    @property
    def paths(self) -> list[str]:
        """The files that count so far."""
        return [path for column in (*self.columns, *self.bulk) for path in column.paths]

    @property
    def has_inputs_in_memory(self) -> bool:
        """Whether the dataset holds an array or a list with the content of each sample."""
        return any(column.is_content and are_distinct(column.keys) for column in self.columns)

    @property
    def lists_samples(self) -> bool:
        """Whether the dataset holds each sample's content or file, or another dataset of the same length."""
        wraps_dataset = any(inner.samples == self.samples for inner in self.inner)
        return wraps_dataset or self.has_inputs_in_memory or any(column.paths for column in self.columns)

    def add_bulk(self, reader: ColumnReader, values: Any) -> None:
        """Add a list, an array or a dict that does not have an item for each sample."""
        column = read_whole_array(values) if is_numeric_array(values) else reader.read(values)
        if not (isinstance(values, Mapping | Set) or column.paths):
            column.keys = as_keys([key_of_bytes(column.keys)])  # The order of a text's tokens matters.
        self.bulk.append(column)

    def add_files(self, names: Iterable[str]) -> None:
        """Add a group of files."""
        paths = [path for name in names if (path := self.files.find(name))]
        if paths:
            keys = np.zeros(len(paths), np.uint64)
            self.bulk.append(Column(keys, paths=paths, path_rows=list(range(len(paths)))))

    def add_named(self, held: HeldValues) -> None:
        """Add the files that single values name, and all the files in the folders that such values name."""
        self.add_files(dict.fromkeys(held.files))
        for folder in held.data_folders:
            # A folder that holds a named file is only the place where that file was looked for.
            if not any(file.startswith(folder + os.sep) for file in held.files):
                self.add_files(files_below(folder))

    def add_opened(self, probe: Probe) -> None:
        """Add the files that loading samples opens."""
        self.add_files(files_like_opened(probe.opened, self.samples or 0, self.paths))

    def add_samples(self, probe: Probe) -> None:
        """Add the values of the samples that were loaded."""
        self.loaded = probe.keys
        self.has_random_values = probe.has_random_values

    def keys_of(self, column: Column) -> Keys:
        """Return the key of each item of a column, with the files that the item names."""
        if not column.paths:
            return column.keys
        return column.keys + column.file_keys(self.files, self.names_count and len(column.paths) > 1)

    def fingerprint(self, has_whole_samples: bool = False, sources: Iterable[str] = ()) -> Fingerprint:
        """Read the files, and return the dataset's fingerprint.

        Args:
            has_whole_samples: Whether the columns are known to cover all that a sample has.
            sources: Files that do not count, but help to explain a change, such as one that was read into
                memory.
        """
        self.files.read([*self.paths, *filter(None, map(self.files.find, sources))])
        samples = self.samples or 0
        is_fully_loaded = samples > 0 and len(self.loaded) == samples
        row_columns, rest = [], list(self.other_keys)
        for column in self.columns:
            if len(column.keys) == samples:
                row_columns.append(self.keys_of(column))
            else:
                rest.append(key_of_set(self.keys_of(column)))
        rest += [key_of_set(self.keys_of(column)) for column in self.bulk]
        for inner in self.inner:
            if inner.samples == samples and inner.rows is not None:
                row_columns.append(inner.rows)
                rest.append(inner.rest)
            else:
                rest.append(key_of(inner.digest))
        if is_fully_loaded:
            row_columns.append(self.loaded_keys())
        elif self.loaded:
            rest.append(key_of_set(as_keys(self.loaded.values())))

        inputs, kinds = self.input_keys(has_whole_samples)
        is_seen_whole = is_fully_loaded and not self.has_random_values
        is_only_sampled = bool(self.loaded) and not (is_seen_whole or self.bulk or self.inner)
        parts: list[Column | Fingerprint] = [*self.columns, *self.bulk, *self.inner]
        limits = [self.files.limit, *(inner.file_limit for inner in self.inner)]
        return Fingerprint(
            samples=self.samples,
            rows=join_columns(row_columns, samples) if row_columns else None,
            inputs=inputs,
            input_kinds=frozenset(kinds),
            rest=key_of(sorted(rest)),
            files={path: key for inner in self.inner for path, key in inner.files.items()} | self.files.keys,
            file_limit=min(filter(None, limits), default=None),
            is_known=bool(row_columns or rest) and all(inner.is_known for inner in self.inner),
            is_partial=is_only_sampled or self.files.is_partial or any(part.is_partial for part in parts),
        )

    def loaded_keys(self) -> Keys:
        """Return a key for each sample, which is 0 for a sample that was not loaded."""
        keys = np.zeros(self.samples or 0, np.uint64)
        keys[list(self.loaded)] = as_keys(self.loaded.values())
        return keys

    def input_keys(self, has_whole_samples: bool) -> tuple[Keys | None, Iterable[str]]:
        """Return the keys by which each sample is recognised in another dataset, and what they were made of.

        Labels are left out where they can be told apart, so a relabelled sample is still the same sample.
        Unless the columns have whole samples, keys that many samples share recognise nothing.
        """
        samples = self.samples or 0
        columns = [column for column in self.columns if len(column.keys) == samples]
        if file_columns := [column for column in columns if column.paths]:
            keys = file_columns[0].file_keys(self.files, with_names=False)
            if has_whole_samples or are_distinct(keys):
                return keys, ["files"]
            names = (path.rpartition(os.sep)[2] for path in file_columns[0].paths)
            np.add.at(keys, file_columns[0].path_rows, as_keys(map(key_of, names)))
            return keys, ["files"]
        for inner in self.inner:
            if inner.samples == samples:
                return inner.inputs, inner.input_kinds
        content_columns = [column for column in columns if column.is_content]
        if has_whole_samples and not content_columns:
            content_columns = columns
        if content_columns and len(columns) == len(self.columns):
            keys = np.stack([scramble(column.keys) for column in content_columns]).sum(axis=0)
            if has_whole_samples or are_distinct(keys):
                return keys, ["values"]
        if self.loaded and samples <= MAX_KEYED_SAMPLES and are_distinct(as_keys(self.loaded.values())):
            return self.loaded_keys(), ["samples"]
        return None, []


def are_distinct(keys: Keys) -> bool:
    """Return whether most of these keys differ, as those of samples do and those of labels do not."""
    sorted_keys = np.sort(keys)
    return 2 * (int(np.count_nonzero(sorted_keys[1:] != sorted_keys[:-1])) + 1) > len(keys)
