"""Computing the fingerprint of any dataset, without changing the dataset or any random generator."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from concern.code_origin import is_user_class
from concern.memory import collector_paused
from concern.seeding import preserving_generators
from data.combined import JoinedDataset
from data.dataset_interface import declares_fingerprint, is_stream, packed_rows_of
from data.fingerprints.arrow import read_table
from data.fingerprints.columns import ColumnReader
from data.fingerprints.files import DataFiles
from data.fingerprints.fingerprint import Fingerprint, concatenate
from data.fingerprints.held import HeldValues, data_attributes
from data.fingerprints.keys import key_of
from data.fingerprints.parts import Parts
from data.fingerprints.probing import probe_samples
from data.loading.contents import is_hugging_face_stream, wrapped_datasets
from data.loading.hugging_face import is_hugging_face_instance
from data.loading.stream_cuts import cuts_of, source_values
from data.row_origin import origin_of

log = logging.getLogger("labrig")

# These are the numbers of samples to load from a dataset that has no `data_fingerprint` method: if it lists
# each sample's data or file, if it has other data or paths, and if it has neither.
SAMPLES_IF_LISTED, SAMPLES_IF_HELD, SAMPLES_IF_GENERATED = 8, 256, 2048

LOADING_FAILED = "loading its samples is slow, writes something, or fails in a separate process"

Names = Sequence[str | PurePath]


class Fingerprinter:
    """Computes the fingerprints (hashes of the data) of datasets, once for each even if loaders share it.

    Args:
        names: The texts and paths among the arguments of each dataset's constructor, by the dataset's id.
        file_limit: The most bytes to read of one file. By default it depends on the dataset's size.
    """

    def __init__(self, names: dict[int, Names] | None = None, file_limit: int | None = None) -> None:
        """Start with an empty cache of dataset fingerprints.

        `names` has the strings and paths that each dataset was constructed with, by the dataset's id. At most
        `file_limit` bytes of each file are hashed.
        """
        self.names = names or {}
        self.file_limit = file_limit
        self.taken: dict[int, tuple[Any, Fingerprint]] = {}  # The reference stops reuse of a dataset's id.

    def __call__(self, dataset: Any) -> Fingerprint:
        """Return a dataset's fingerprint, which is computed on the first call and then cached."""
        if id(dataset) not in self.taken:
            # A dataset that refers to itself finds this entry, which ends the recursion.
            self.taken[id(dataset)] = dataset, Fingerprint(samples=None)
            # Listing many files makes many objects, which the garbage collector would scan again and again.
            with preserving_generators(), collector_paused():
                self.taken[id(dataset)] = dataset, self.try_to_take(dataset)
        return self.taken[id(dataset)][1]

    def with_limit(self, file_limit: int | None) -> "Fingerprinter":
        """Return a new Fingerprinter that hashes at most `file_limit` bytes of each file.

        Hashes of large files can be compared with an earlier run's only if the limit is the same.
        """
        return Fingerprinter(self.names, file_limit)

    def try_to_take(self, dataset: Any) -> Fingerprint:
        """Compute a dataset's fingerprint. If that fails, warn and return one that is marked as unknown.

        The error is raised instead if the dataset has its own `data_fingerprint` method.
        """
        try:
            return self.take(dataset)
        except Exception as error:  # A dataset may hold any object, and must train all the same.
            if declares_fingerprint(dataset):
                raise
            samples = None if is_stream(type(dataset)) else len(dataset)
            return as_unknown(Fingerprint(samples=samples), dataset, f"{error!r:.200}")

    def take(self, dataset: Any) -> Fingerprint:
        """Compute a dataset's fingerprint (the hashes of its data), in the way that suits its kind.

        An inner dataset's fingerprint comes from `self(inner)`, which caches it.
        """
        samples = None if is_stream(type(dataset)) else len(dataset)
        if samples == 0:
            return Fingerprint(samples=0)
        if declares_fingerprint(dataset):
            return self.of_declared(dataset.data_fingerprint(), packed_rows_of(dataset) or samples)
        if origin := origin_of(dataset):  # A tokenized dataset is identified by its untokenized rows.
            source = self(origin.source)
            return source if origin.kept_rows is None else source.select(origin.kept_rows)
        if wrapped := wrapped_datasets(dataset):
            return self.of_wrapper(dataset, wrapped)
        if is_hugging_face_stream(dataset):
            # Hash the stream's source files and settings, and then its calls of `take` and `skip`.
            source = self.of_declared(dict(enumerate(source_values(dataset))), None)
            return replace(source, rest=key_of((source.rest, cuts_of(dataset))))
        if is_hugging_face_instance(dataset, "Dataset"):
            # Hash every column of the dataset's Arrow table.
            collector = Parts(len(dataset), DataFiles(self.file_limit))
            collector.columns = read_table(dataset, ColumnReader(collector.files))
            return collector.fingerprint(has_whole_samples=True)
        return self.of_undeclared(dataset, samples)

    def of_wrapper(self, dataset: Any, wrapped: list[Any]) -> Fingerprint:
        """Return the fingerprint of a dataset that is a concatenation or a subset of the `wrapped` ones."""
        if isinstance(dataset, Subset):
            return self(dataset.dataset).select(np.asarray(dataset.indices))
        fingerprints = [self(inner) for inner in wrapped]
        whole = fingerprints[0] if len(fingerprints) == 1 else concatenate(fingerprints)
        if isinstance(dataset, JoinedDataset) or not hasattr(dataset, "locate"):
            return whole
        starts = dict(zip(map(id, wrapped), np.cumsum([0, *map(len, wrapped)]).tolist(), strict=False))
        places = map(dataset.locate, range(len(dataset)))
        return whole.select([starts[id(inner)] + index for inner, index in places])

    def of_declared(self, value: Any, samples: int | None) -> Fingerprint:
        """Return a dataset's fingerprint, given the `value` that its `data_fingerprint` method returned.

        `samples` is the dataset's length, or None for an iterable dataset.
        """
        contents = HeldValues(samples)
        contents.add_all(value.values() if isinstance(value, dict) else [value])
        collector = self.parts_of(contents, folders=())
        collector.add_named(contents)
        if contents.settings:
            collector.other_keys.append(key_of(ColumnReader(collector.files).plain(contents.settings, None)))
        return collector.fingerprint(has_whole_samples=True)

    def of_undeclared(self, dataset: Any, samples: int | None) -> Fingerprint:
        """Return the fingerprint of a user's dataset that has no `data_fingerprint` method.

        It is made from the data and the paths in the dataset's attributes. Where those may not cover
        everything, some samples are loaded in a forked process, to hash them or the files that they open.
        `samples` is the dataset's length, or None for an iterable dataset, from which nothing is loaded.
        """
        contents = HeldValues(samples)
        if isinstance(dataset, Sequence | np.ndarray | Tensor) and not is_user_class(type(dataset)):
            contents.add(dataset)
        else:
            contents.add_all(data_attributes(dataset).values())
        contents.add_all(self.names.get(id(dataset), ()))
        collector = self.parts_of(contents, contents.folders)
        collector.names_count = True
        if samples is None:
            if not collector.paths:
                collector.add_named(contents)
            return collector.fingerprint()
        has_paths = bool(contents.files or contents.data_folders or collector.paths)
        if collector.lists_samples:
            if collector.has_inputs_in_memory and not has_paths:
                return collector.fingerprint(sources=contents.files)
            probe = probe_samples(dataset, SAMPLES_IF_LISTED)
            collector.add_opened(probe)
            fingerprint = collector.fingerprint(sources=contents.files)
            return as_unknown(fingerprint, dataset, LOADING_FAILED) if probe.has_failed else fingerprint

        probe = probe_samples(
            dataset, SAMPLES_IF_HELD if has_paths or contents.bulk else SAMPLES_IF_GENERATED
        )
        if probe.has_failed:
            return as_unknown(Fingerprint(samples=samples), dataset, LOADING_FAILED)
        if len(probe.keys) == samples and not probe.has_random_values:
            # Every sample was loaded and hashed, so the dataset's attributes do not matter.
            collector = Parts(samples, collector.files)
            collector.add_samples(probe)
            return collector.fingerprint(
                sources=[*contents.files, *chain.from_iterable(probe.opened.values())]
            )
        collector.add_samples(probe)
        collector.add_opened(probe)
        if not collector.paths:
            collector.add_named(contents)
        return collector.fingerprint()

    def parts_of(self, held: HeldValues, folders: Sequence[str]) -> Parts:
        """Start a fingerprint by hashing the lists, arrays and inner datasets that were found in a dataset.

        `held` has those values. File names in them may be relative to `folders`.
        """
        parts = Parts(held.samples, DataFiles(self.file_limit))
        reader = ColumnReader(parts.files, folders)
        parts.columns = [reader.read(values) for values in held.columns]
        for values in held.bulk:
            parts.add_bulk(reader, values)
        parts.inner = [self(dataset) for dataset in held.datasets]
        return parts


def as_unknown(fingerprint: Fingerprint, dataset: Any, reason: str) -> Fingerprint:
    """Return the fingerprint without a digest, and warn that a change of the dataset will go unnoticed."""
    log.warning(
        f"the data of {type(dataset).__name__} has no fingerprint ({reason}); "
        "give the class a method `data_fingerprint`"
    )
    return replace(fingerprint, is_known=False)
