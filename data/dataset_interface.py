"""Everything that a dataset may offer to labrig, and how labrig finds out whether it does.

A dataset is a plain class. It either has indices (`__len__` and `__getitem__`) or is a stream (`__iter__`),
as `Dataset` and `Stream` in concern/roles.py say. Each protocol below is one more thing that it may offer. A
stream may also have a `__len__`, from which the run's length is worked out.

A file may also name an attribute of the dataset: a loader's `weights` does, and so do SplitDataset's
`stratify_by` and `group_by`, for which data/sample_values.py compares a list of that name with the samples.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from concern.roles import Collator, Stateful


class HasCollate(Protocol):
    """A dataset that knows how its samples are joined into a batch. A loader's `collect_fn` wins over it."""

    collate: Collator


class HasEpochs(Protocol):
    def set_epoch(self, epoch: int) -> None:
        """Prepare an epoch. A resume calls this for its own epoch only, so the number must settle all."""


class LoadsBatches(Protocol):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        """Return the samples of a whole batch, in one call."""


class DrawsSamples(Protocol):
    def draw_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return a sample, in place of `__getitem__`, drawing any random numbers from `rng`."""


class DrawsUint8Samples(DrawsSamples, Protocol):
    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return a sample whose pixels are still 8-bit, for a collate function that has `accepts_uint8`."""


class HasLengths(Protocol):
    """A dataset that lists the length of each sample, so that `LengthBatches` need not load them."""

    lengths: Sequence[int]


class HasClasses(Protocol):
    """A classifier's dataset that names its classes, in the order of their numbers, for `labrig predict`."""

    classes: Sequence[str]


class ReadsInputs(Protocol):
    def read_input(self, text: str) -> Any:
        """Return a sample for a word, such as a path, that was typed after `labrig predict RUN`."""


class Surveys(Protocol):
    def survey(self, dataset: Any) -> Any:
        """Read every sample for `labrig check --data`, and return a `summary()`, `notes` and `errors`."""


class DrawsContactSheet(Protocol):
    def contact_sheet(self, samples: list[Any]) -> Any:
        """Return one picture of these training samples, for `labrig check --data`."""


def is_stream(dataset_class: type) -> bool:
    """Return whether datasets of this class can only be read in order."""
    if issubclass(dataset_class, torch.utils.data.IterableDataset):
        return True
    return not (hasattr(dataset_class, "__getitem__") and hasattr(dataset_class, "__len__"))


def length_if_known(iterable: Any) -> int | None:
    """Return the `len` of a stream or a sampler, or None if it has none.

    A wrapper such as torch's ChainDataset has `__len__`, and raises from it if a stream inside it has none.
    """
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):
        return None


def collate_of(dataset: HasCollate | Any) -> Collator | None:
    return getattr(dataset, "collate", None)


def lengths_of(dataset: HasLengths | Any) -> Sequence[int] | None:
    return getattr(dataset, "lengths", None)


def has_epochs(value: Any) -> TypeGuard[HasEpochs]:
    """Return whether a value has `set_epoch`. Its class is asked, since some dicts claim any attribute."""
    return hasattr(type(value), "set_epoch")


def has_state(value: Any) -> TypeGuard[Stateful]:
    """Return whether a dataset or a sampler has a state for checkpoints. A stream's says where it is."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def draws_samples(dataset: Any) -> TypeGuard[DrawsSamples]:
    return hasattr(dataset, "draw_sample")


def draws_uint8_samples(dataset: Any) -> TypeGuard[DrawsUint8Samples]:
    return hasattr(dataset, "draw_uint8_sample")


def has_survey(dataset: Any) -> TypeGuard[Surveys]:
    return hasattr(dataset, "survey")


def has_contact_sheet(dataset: Any) -> TypeGuard[DrawsContactSheet]:
    return hasattr(dataset, "contact_sheet")


def loads_batches(dataset: Any) -> TypeGuard[LoadsBatches]:
    """Return whether a dataset has a `__getitems__` that would not bypass a subclass's `__getitem__`."""
    if draws_samples(dataset):
        return False
    if type(dataset) is torch.utils.data.Subset:
        return loads_batches(dataset.dataset)
    for base in type(dataset).__mro__:
        if vars(base).keys() & {"__getitem__", "__getitems__"}:
            return callable(vars(base).get("__getitems__"))
    return False
