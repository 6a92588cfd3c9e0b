"""Combining the hashes of a dataset's lists, files, loaded samples and inner datasets into a fingerprint."""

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
    """Collects everything that goes into one dataset's fingerprint, and then combines it in `fingerprint`.

    Attributes:
        columns: The hashes of the lists and arrays that have an item for each sample.
        bulk: The hashes of the other lists, arrays and groups of files. The order of these hashes does not
            matter.
        inner: The fingerprints of the datasets inside this one.
        loaded: The hash of each sample that was loaded in a dry run, by its index.
        has_random_values: Whether the hashes in `loaded` leave out a value that changes with each load.
        other_keys: The hashes of anything else that belongs in the fingerprint.
        names_count: Whether files' names are hashed too, since a user's class may take its labels from them.
        samples: The dataset's length, or None for an iterable dataset.
    """

    def __init__(self, samples: int | None, files: DataFiles) -> None:
        """Start collecting the fingerprint of a dataset whose length is `samples` (None if unknown).

        `files` finds and hashes the dataset's files.
        """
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
        """The paths of the files that have been added to the fingerprint so far."""
        return [path for column in (*self.columns, *self.bulk) for path in column.paths]

    @property
    def has_inputs_in_memory(self) -> bool:
        """Whether the dataset has an array or a list of each sample's real data, not just ids or labels."""
        return any(column.is_content and are_distinct(column.keys) for column in self.columns)

    @property
    def lists_samples(self) -> bool:
        """Whether the dataset has each sample's data or file path, or wraps a dataset of equal length."""
        wraps_dataset = any(inner.samples == self.samples for inner in self.inner)
        return wraps_dataset or self.has_inputs_in_memory or any(column.paths for column in self.columns)

    def add_bulk(self, reader: ColumnReader, values: Any) -> None:
        """Add to the fingerprint a list, an array or a dict that is not per-sample, such as a corpus."""
        column = read_whole_array(values) if is_numeric_array(values) else reader.read(values)
        if not (isinstance(values, Mapping | Set) or column.paths):
            column.keys = as_keys([key_of_bytes(column.keys)])  # The order of a text's tokens matters.
        self.bulk.append(column)

    def add_files(self, names: Iterable[str]) -> None:
        """Add these files to the dataset's fingerprint as one group, skipping any that do not exist."""
        paths = [path for name in names if (path := self.files.find(name))]
        if paths:
            keys = np.zeros(len(paths), np.uint64)
            self.bulk.append(Column(keys, paths=paths, path_rows=list(range(len(paths)))))

    def add_named(self, held: HeldValues) -> None:
        """Add to the fingerprint the files that a dataset's settings name, and those in the named folders.

        `held` has the values that were found in the dataset.
        """
        self.add_files(dict.fromkeys(held.files))
        for folder in held.data_folders:
            # If the dataset names a file in this folder, assume that it reads only that file there.
            if not any(file.startswith(folder + os.sep) for file in held.files):
                self.add_files(files_below(folder))

    def add_opened(self, probe: Probe) -> None:
        """Add to the fingerprint the files that the dataset opens when it loads its samples.

        `probe` has the files that were opened for a few samples in a dry run. The other samples are assumed
        to read similar files, which are added too.
        """
        self.add_files(files_like_opened(probe.opened, self.samples or 0, self.paths))

    def add_samples(self, probe: Probe) -> None:
        """Add to the fingerprint the hashes of the samples that the dry run `probe` loaded."""
        self.loaded = probe.keys
        self.has_random_values = probe.has_random_values

    def keys_of(self, column: Column) -> Keys:
        """Return the hash of each item of a column, combined with the hashes of the files that it names."""
        if not column.paths:
            return column.keys
        return column.keys + column.file_keys(self.files, self.names_count and len(column.paths) > 1)

    def fingerprint(self, has_whole_samples: bool = False, sources: Iterable[str] = ()) -> Fingerprint:
        """Hash the collected files, and combine all the hashes into the dataset's fingerprint.

        Args:
            has_whole_samples: Whether `self.columns` is known to cover all the data of each sample.
            sources: Files that do not affect the digest, but are recorded to help explain a change. An
                example is a file that the dataset has read into memory.
        """
        self.files.read([*self.paths, *filter(None, map(self.files.find, sources))])
        samples = self.samples or 0
        is_fully_loaded = samples > 0 and len(self.loaded) == samples
        per_sample_hashes, other_hashes = [], list(self.other_keys)
        for column in self.columns:
            if len(column.keys) == samples:
                per_sample_hashes.append(self.keys_of(column))
            else:
                other_hashes.append(key_of_set(self.keys_of(column)))
        other_hashes += [key_of_set(self.keys_of(column)) for column in self.bulk]
        for inner in self.inner:
            if inner.samples == samples and inner.rows is not None:
                per_sample_hashes.append(inner.rows)
                other_hashes.append(inner.rest)
            else:
                other_hashes.append(key_of(inner.digest))
        if is_fully_loaded:
            per_sample_hashes.append(self.loaded_keys())
        elif self.loaded:
            other_hashes.append(key_of_set(as_keys(self.loaded.values())))

        inputs, kinds = self.input_keys(has_whole_samples)
        is_seen_whole = is_fully_loaded and not self.has_random_values
        is_only_sampled = bool(self.loaded) and not (is_seen_whole or self.bulk or self.inner)
        parts: list[Column | Fingerprint] = [*self.columns, *self.bulk, *self.inner]
        limits = [self.files.limit, *(inner.file_limit for inner in self.inner)]
        return Fingerprint(
            samples=self.samples,
            rows=join_columns(per_sample_hashes, samples) if per_sample_hashes else None,
            inputs=inputs,
            input_kinds=frozenset(kinds),
            rest=key_of(sorted(other_hashes)),
            files={path: key for inner in self.inner for path, key in inner.files.items()} | self.files.keys,
            file_limit=min(filter(None, limits), default=None),
            is_known=bool(per_sample_hashes or other_hashes) and all(inner.is_known for inner in self.inner),
            is_partial=is_only_sampled or self.files.is_partial or any(part.is_partial for part in parts),
        )

    def loaded_keys(self) -> Keys:
        """Return an array with the hash of each sample that a dry run loaded, and 0 for every other."""
        keys = np.zeros(self.samples or 0, np.uint64)
        keys[list(self.loaded)] = as_keys(self.loaded.values())
        return keys

    def input_keys(self, has_whole_samples: bool) -> tuple[Keys | None, Iterable[str]]:
        """Return a hash per sample by which to recognise it in another dataset, and what was hashed.

        The hashes come from the samples' files, an inner dataset, data in memory or the loaded samples, in
        that order of preference. They are None if none of those identifies the samples.

        Labels are left out where possible, so a relabelled sample is still recognised. Hashes that many
        samples share identify nothing, unless `has_whole_samples` says that the columns cover all the data of
        each sample.
        """
        samples = self.samples or 0
        columns = [column for column in self.columns if len(column.keys) == samples]
        if file_columns := [column for column in columns if column.paths]:
            keys = file_columns[0].file_keys(self.files, with_names=False)
            if has_whole_samples or are_distinct(keys):
                return keys, ["files"]
            # Many samples name identical files, so the files' names must distinguish them.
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
    """Return whether over half of these hashes are distinct, as is typical of samples but not of labels."""
    sorted_keys = np.sort(keys)
    return 2 * (int(np.count_nonzero(sorted_keys[1:] != sorted_keys[:-1])) + 1) > len(keys)
