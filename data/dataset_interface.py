"""The methods and attributes that labrig looks for on a dataset, and the functions that test for them.

A dataset is a plain class. It is either map-style (`__len__` and `__getitem__`) or iterable (`__iter__`),
which labrig calls a stream: see `Dataset` and `Stream` in concern/roles.py. Each protocol below is an
optional extra. A stream may also have a `__len__`, from which the run's length is worked out.

An experiment file may also name an attribute of the dataset, in a loader's `weights` or in SplitDataset's
`stratify_by` and `group_by`. For the last two, data/sample_values.py checks the attribute against the
samples.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from concern.roles import Collator, Stateful


class HasCollate(Protocol):
    """A dataset with its own collate function, which is used unless the loader has a `collect_fn`."""

    collate: Collator


class HasEpochs(Protocol):
    def set_epoch(self, epoch: int) -> None:
        """Prepare the dataset for an epoch, for example by choosing its shuffling seed.

        A resumed run skips the calls for earlier epochs, so the effect must depend on `epoch` alone.
        """


class LoadsBatches(Protocol):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        """Return the samples of a whole batch, in one call."""


class DrawsSamples(Protocol):
    def draw_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return a sample, taking any random numbers from `rng`.

        The loader prefers this to indexing, unless a subclass overrides only `__getitem__`.
        """


class DrawsUint8Samples(DrawsSamples, Protocol):
    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return a sample whose pixels are still 8-bit, for a collate function that has `accepts_uint8`."""


class DrawsCollatedBatches(Protocol):
    def draw_collated_batch(self, indices: list[int], rngs: Iterator[np.random.Generator]) -> Any:
        """Return what the default collation would make of these samples, without making each of them.

        `rngs` yields the generator that `draw_sample` would get for each sample.
        """


class HasLengths(Protocol):
    """A dataset that lists the length of each sample, so that `LengthBatches` need not load them."""

    lengths: Sequence[int]


class HasClasses(Protocol):
    """A classifier's dataset that names its classes, in the order of their numbers."""

    classes: Sequence[str]


class DeclaresFingerprint(Protocol):
    def data_fingerprint(self) -> Any:
        """Return a value that labrig hashes to identify the data, instead of inspecting the dataset.

        That is a text such as a version, a number, an array, a path, a dataset, or a list or a dict of those.
        For the path of a file or folder, its contents are hashed. A list with an item for each sample lets
        labrig recognise single samples.
        """


class PacksRows(Protocol):
    """A dataset whose samples each hold several rows of its source, of which there are `packed_rows`.

    Its `data_fingerprint` has an item for each of those rows, so changes and overlaps are counted in them.
    """

    packed_rows: int | None


class HasAddedTokens(Protocol):
    def added_tokens(self) -> Iterator[tuple[int, str, bool]]:
        """Yield the id and the text of each added or special token in the data, and whether it is learnt."""


class LeavesOutRows(Protocol):
    """A dataset that skips some rows of its file. `left_out_rows` has the reason for each, by row index."""

    left_out_rows: dict[int, str]


class ReadsInputs(Protocol):
    def read_input(self, text: str) -> Any:
        """Turn a command-line argument of `labrig predict RUN`, such as a path, into a sample."""


class LoadsUnprocessed(Protocol):
    def load(self, index: int) -> Any:
        """Return a detection sample before its data processes, for scoring and for cutting out its lines."""


class Surveys(Protocol):
    def survey(self, dataset: Any) -> Any:
        """Read every sample of `dataset` for `labrig check --data`, and return a report.

        The report must have a method `summary()` and the attributes `notes` and `errors`.
        """


class DrawsContactSheet(Protocol):
    def contact_sheet(self, samples: list[Any]) -> Any:
        """Return one picture of these training samples, for `labrig check --data`."""


class GeneratedDataset:
    """The base of the built-in datasets that make up their samples from a `seed`."""

    seed: int


def is_stream(dataset_class: type) -> bool:
    """Return whether this is an iterable dataset class (a stream) rather than a map-style one."""
    if issubclass(dataset_class, torch.utils.data.IterableDataset):
        return True
    return not (hasattr(dataset_class, "__getitem__") and hasattr(dataset_class, "__len__"))


def length_if_known(iterable: Any) -> int | None:
    """Return the `len` of an iterable dataset or a sampler, or None if it has no length.

    Testing for `__len__` is not enough: torch's ChainDataset has that method, but raises an error from it if
    one of its inner datasets has no length.
    """
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):
        return None


def collate_of(dataset: HasCollate | Any) -> Collator | None:
    """Return the dataset's own collate function, or None if it has none."""
    return getattr(dataset, "collate", None)


def lengths_of(dataset: HasLengths | Any) -> Sequence[int] | None:
    """Return the dataset's list of sample lengths, or None if it has none."""
    return getattr(dataset, "lengths", None)


def packed_rows_of(dataset: PacksRows | Any) -> int | None:
    """Return the number of rows that the dataset packs into its samples, or None if it does not pack."""
    return getattr(dataset, "__dict__", {}).get("packed_rows")


def has_epochs(value: Any) -> TypeGuard[HasEpochs]:
    """Return whether an object has a `set_epoch` method.

    The method is looked up on the class, since some dict subclasses return a value for any attribute name.
    """
    return hasattr(type(value), "set_epoch")


def has_state(value: Any) -> TypeGuard[Stateful]:
    """Return whether a dataset or a sampler has a state that checkpoints can save and restore."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def declares_fingerprint(dataset: Any) -> TypeGuard[DeclaresFingerprint]:
    """Return whether the dataset's class has `data_fingerprint`. A wrapper's `__getattr__` does not count."""
    return hasattr(type(dataset), "data_fingerprint")


def draws_samples(dataset: Any) -> TypeGuard[DrawsSamples]:
    return hasattr(dataset, "draw_sample")


def draws_uint8_samples(dataset: Any) -> TypeGuard[DrawsUint8Samples]:
    return hasattr(dataset, "draw_uint8_sample")


def draws_collated_batches(dataset: Any) -> TypeGuard[DrawsCollatedBatches]:
    """Return whether the dataset's own class defines `draw_collated_batch`.

    An inherited method does not count, since it would bypass whatever the subclass changes in the samples.
    """
    return "draw_collated_batch" in vars(type(dataset))


def has_added_tokens(dataset: Any) -> TypeGuard[HasAddedTokens]:
    return callable(getattr(type(dataset), "added_tokens", None))


def has_survey(dataset: Any) -> TypeGuard[Surveys]:
    return hasattr(dataset, "survey")


def has_contact_sheet(dataset: Any) -> TypeGuard[DrawsContactSheet]:
    return hasattr(dataset, "contact_sheet")


def loads_batches(dataset: Any) -> TypeGuard[LoadsBatches]:
    """Return whether a batch should be loaded with one call of the dataset's `__getitems__`.

    The answer is False if the dataset has `draw_sample`, or if a subclass overrides `__getitem__` but
    inherits `__getitems__`. Calling `__getitems__` would bypass those methods.
    """
    if draws_samples(dataset):
        return False
    if type(dataset) is torch.utils.data.Subset:
        return loads_batches(dataset.dataset)
    for base in type(dataset).__mro__:
        if vars(base).keys() & {"__getitem__", "__getitems__"}:
            return callable(vars(base).get("__getitems__"))
    return False
