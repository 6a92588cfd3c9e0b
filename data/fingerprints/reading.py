"""Taking the fingerprint of any dataset, without changing the dataset or any random generator."""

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
from concern.seeding import preserving_generators
from data.combined import JoinedDataset
from data.dataset_interface import declares_fingerprint, is_stream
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

# These are the numbers of samples to load from a dataset that does not declare its data: if it lists each
# sample, if it holds or names other data, and if its samples are all that there is to see.
SAMPLES_IF_LISTED, SAMPLES_IF_HELD, SAMPLES_IF_GENERATED = 8, 256, 2048

LOADING_FAILED = "loading its samples is slow, writes something, or fails in a separate process"

Names = Sequence[str | PurePath]


class Fingerprinter:
    """Takes fingerprints, and reads each dataset only once even if several loaders share it.

    Args:
        names: The texts and paths among the arguments of each dataset's constructor, by the dataset's id.
        file_limit: The most bytes to read of one file. By default it depends on the dataset's size.
    """

    def __init__(self, names: dict[int, Names] | None = None, file_limit: int | None = None) -> None:
        self.names = names or {}
        self.file_limit = file_limit
        self.taken: dict[int, tuple[Any, Fingerprint]] = {}  # Holding a dataset keeps its id from reuse.

    def __call__(self, dataset: Any) -> Fingerprint:
        """Return the fingerprint of a dataset."""
        if id(dataset) not in self.taken:
            # A dataset that holds itself finds this entry, which ends the recursion.
            self.taken[id(dataset)] = dataset, Fingerprint(samples=None)
            with preserving_generators():
                self.taken[id(dataset)] = dataset, self.try_to_take(dataset)
        return self.taken[id(dataset)][1]

    def with_limit(self, file_limit: int | None) -> "Fingerprinter":
        """Return a Fingerprinter that reads this much of each file, so that its keys match earlier ones."""
        return Fingerprinter(self.names, file_limit)

    def try_to_take(self, dataset: Any) -> Fingerprint:
        """Return a dataset's fingerprint, which is unknown if the dataset holds something unreadable."""
        try:
            return self.take(dataset)
        except Exception as error:  # A dataset may hold any object, and must train all the same.
            if declares_fingerprint(dataset):
                raise
            samples = None if is_stream(type(dataset)) else len(dataset)
            return as_unknown(Fingerprint(samples=samples), dataset, f"{error!r:.200}")

    def take(self, dataset: Any) -> Fingerprint:
        """Read a dataset in the way that suits its kind."""
        samples = None if is_stream(type(dataset)) else len(dataset)
        if samples == 0:
            return Fingerprint(samples=0)
        if declares_fingerprint(dataset):
            return self.of_declared(dataset.data_fingerprint(), samples)
        if origin := origin_of(dataset):
            source = self(origin.source)
            return source if origin.kept_rows is None else source.select(origin.kept_rows)
        if wrapped := wrapped_datasets(dataset):
            return self.of_wrapper(dataset, wrapped)
        if is_hugging_face_stream(dataset):
            source = self.of_declared(dict(enumerate(source_values(dataset))), None)
            return replace(source, rest=key_of((source.rest, cuts_of(dataset))))
        if is_hugging_face_instance(dataset, "Dataset"):
            parts = Parts(len(dataset), DataFiles(self.file_limit))
            parts.columns = read_table(dataset, ColumnReader(parts.files))
            return parts.fingerprint(has_whole_samples=True)
        return self.of_undeclared(dataset, samples)

    def of_wrapper(self, dataset: Any, wrapped: list[Any]) -> Fingerprint:
        """Return the fingerprint of a dataset that joins the `wrapped` datasets, or takes a part of them."""
        if isinstance(dataset, Subset):
            return self(dataset.dataset).select(np.asarray(dataset.indices))
        parts = [self(inner) for inner in wrapped]
        whole = parts[0] if len(parts) == 1 else concatenate(parts)
        if isinstance(dataset, JoinedDataset) or not hasattr(dataset, "locate"):
            return whole
        starts = dict(zip(map(id, wrapped), np.cumsum([0, *map(len, wrapped)]).tolist(), strict=False))
        places = map(dataset.locate, range(len(dataset)))
        return whole.select([starts[id(inner)] + index for inner, index in places])

    def of_declared(self, value: Any, samples: int | None) -> Fingerprint:
        """Return the fingerprint of the data that `value` stands for, as `data_fingerprint` returns it."""
        held = HeldValues(samples)
        held.add_all(value.values() if isinstance(value, dict) else [value])
        parts = self.parts_of(held, folders=())
        parts.add_named(held)
        if held.settings:
            parts.other_keys.append(key_of(ColumnReader(parts.files).plain(held.settings, None)))
        return parts.fingerprint(has_whole_samples=True)

    def of_undeclared(self, dataset: Any, samples: int | None) -> Fingerprint:
        """Return the fingerprint of a user's dataset, from what it holds and what loading samples shows."""
        held = HeldValues(samples)
        if isinstance(dataset, Sequence | np.ndarray | Tensor) and not is_user_class(type(dataset)):
            held.add(dataset)
        else:
            held.add_all(data_attributes(dataset).values())
        held.add_all(self.names.get(id(dataset), ()))
        parts = self.parts_of(held, held.folders)
        parts.names_count = True
        if samples is None:
            if not parts.paths:
                parts.add_named(held)
            return parts.fingerprint()
        names_paths = bool(held.files or held.data_folders or parts.paths)
        if parts.lists_samples:
            if parts.has_inputs_in_memory and not names_paths:
                return parts.fingerprint(sources=held.files)
            probe = probe_samples(dataset, SAMPLES_IF_LISTED)
            parts.add_opened(probe)
            fingerprint = parts.fingerprint(sources=held.files)
            return as_unknown(fingerprint, dataset, LOADING_FAILED) if probe.has_failed else fingerprint

        probe = probe_samples(dataset, SAMPLES_IF_HELD if names_paths or held.bulk else SAMPLES_IF_GENERATED)
        if probe.has_failed:
            return as_unknown(Fingerprint(samples=samples), dataset, LOADING_FAILED)
        if len(probe.keys) == samples and not probe.has_random_values:
            parts = Parts(samples, parts.files)  # The samples say everything, whatever else is held.
            parts.add_samples(probe)
            return parts.fingerprint(sources=[*held.files, *chain.from_iterable(probe.opened.values())])
        parts.add_samples(probe)
        parts.add_opened(probe)
        if not parts.paths:
            parts.add_named(held)
        return parts.fingerprint()

    def parts_of(self, held: HeldValues, folders: Sequence[str]) -> Parts:
        """Hash the lists, arrays and inner datasets among `held`. File names may be relative to `folders`."""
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
