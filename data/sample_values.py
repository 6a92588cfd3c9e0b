"""Finding the value that each sample of a dataset has for SplitDataset's `stratify_by` or `group_by`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from concern.errors import InputError, suggest
from concern.seeding import generator
from data.combined import DatasetView
from data.loading.hugging_face import is_hugging_face_instance

log = logging.getLogger("labrig")

Key = int | str  # This is a key of a dict sample, a position in a tuple sample, or the name of a list.

CHECKED_SAMPLES = (
    50  # A list such as `dataset.labels` is checked against this many samples before it is used.
)


class ListsValues(ABC):
    """A built-in dataset that can give some of its samples' values without loading any sample."""

    @abstractmethod
    def known_values(self, key: Key) -> list[Any] | None:
        """Return the value under `key` of every sample, or None if that would mean loading the samples."""


def encode_sample_values(dataset: Any, key: Key, argument: str) -> np.ndarray:
    """Encode each sample's value for `key` as an integer, numbering the distinct values in sorted order.

    The labels "dog", "cat", "dog" give [1, 0, 1]. SplitDataset uses the result as class or group ids.
    `argument` is the setting that named `key` (`stratify_by` or `group_by`), for error messages.
    """
    values = [require_scalar(value, key, argument) for value in values_of(dataset, key, argument)]
    try:
        ranks = {value: rank for rank, value in enumerate(sorted(set(values)))}
    except TypeError:
        raise InputError(
            f"`{argument}`: the values of `{key}` mix numbers and text; make them one kind"
        ) from None
    return np.array([ranks[value] for value in values])


def values_of(dataset: Any, key: Key, argument: str) -> list[Any]:
    """Return the value of `key`, such as `label`, for every sample of the dataset.

    Loading every sample may be slow, so a Hugging Face column or a list attribute of the dataset is used
    where there is one. `argument` is the setting that named `key` (`stratify_by` or `group_by`), for
    messages.
    """
    if isinstance(dataset, DatasetView):
        return dataset.gather([values_of(inner, key, argument) for inner in dataset.datasets])
    if is_hugging_face_instance(dataset, "Dataset") and key in dataset.column_names:
        return list(dataset.with_format(None)[key])
    if isinstance(dataset, ListsValues) and (known_values := dataset.known_values(key)) is not None:
        return known_values
    list_name = find_list_name(dataset, key)
    if list_name is None:
        return load_values(dataset, key, argument)
    return choose_list_or_samples(dataset, list_name, key, argument)


def find_list_name(dataset: Any, key: Key) -> str | None:
    """Return the name of the dataset's attribute that may list each sample's `key`, or None.

    For the key `label`, the attributes `label` and `labels` are tried. The attribute must be a list, a tuple
    or an array that is as long as the dataset.
    """
    if not isinstance(key, str):
        return None
    for name in (key, f"{key}s"):
        attribute: Any = getattr(dataset, name, None)
        is_list = isinstance(attribute, list | tuple) or getattr(attribute, "ndim", 0) > 0
        if is_list and len(attribute) == len(dataset):
            return name
    return None


def choose_list_or_samples(dataset: Any, list_name: str, key: Key, argument: str) -> list[Any]:
    """Return each sample's value for `key`, from the dataset's attribute `list_name` if that is reliable.

    An attribute such as `dataset.labels` saves loading every sample, but it may be in another order, or mean
    something else. So it is compared with a few random samples, provided that they have `key`. If they
    disagree, all samples are loaded and their values are returned, unless those values change with each load
    or only rename the listed ones. The log says which source was used. `argument` is the setting that named
    `key`, for messages.
    """
    listed_values = list(getattr(dataset, list_name))
    subject = f"`{argument}: {key}`"
    list_title = f"the list `{type(dataset).__name__}.{list_name}`"
    indices = generator("split check").permutation(len(dataset))[:CHECKED_SAMPLES].tolist()
    if not indices or load_scalar(dataset, indices[0], key) is None:
        log.info(f"{subject} takes {list_title}, since a sample has no such single value")
        return listed_values
    checked_values = [load_scalar(dataset, index, key) for index in indices]
    if checked_values == [as_scalar(listed_values[index]) for index in indices]:
        log.info(f"{subject} takes {list_title}, which agrees with the {len(indices)} samples compared")
        return listed_values
    if checked_values != [load_scalar(dataset, index, key) for index in indices]:
        # Random values, as with label noise, would make the two sides of a split overlap.
        log.info(f"{subject} takes {list_title}, since a sample's value changes each time that it is loaded")
        return listed_values
    sample_values = load_values(dataset, key, argument)
    if is_same_grouping(sample_values, listed_values):
        log.info(f"{subject} takes {list_title}, which groups the samples just as their own values do")
        return listed_values
    log.info(f"{subject} takes the values of the samples, since {list_title} has others")
    return sample_values


def is_same_grouping(values: list[Any], other_values: list[Any]) -> bool:
    """Return whether two lists are equal up to renaming, as ["cat", "dog", "cat"] and [0, 1, 0] are."""
    pairs = set(zip(map(as_scalar, values), map(as_scalar, other_values), strict=True))
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def load_values(dataset: Any, key: Key, argument: str) -> list[Any]:
    """Load every sample and return the list of `sample[key]`.

    Raise an InputError if a sample has no such key. `argument` is the setting that named `key`, for that
    error.
    """
    values = []
    for index in range(len(dataset)):
        sample = dataset[index]
        try:
            values.append(sample[key])
        except (LookupError, TypeError):
            if isinstance(sample, Mapping):
                fix = suggest(str(key), map(str, sample))
            else:
                fix = "give a position in its tuple, from 0, or the name of a list in the dataset"
            raise InputError(f"`{argument}`: sample {index} has no `{key}`; {fix}") from None
    return values


def load_scalar(dataset: Any, index: int, key: Key) -> Any:
    """Return `dataset[index][key]` as a Python number or string, or None if it is missing or is neither."""
    sample = dataset[index]
    try:
        return as_scalar(sample[key])
    except (LookupError, TypeError):
        return None


def as_scalar(value: Any) -> Any:
    """Convert a number, a string or a one-element array or tensor to a Python scalar, or return None."""
    if hasattr(value, "reshape") and len(value.reshape(-1)) == 1:
        value = value.item()
    return value if isinstance(value, str | bytes | int | float) else None


def require_scalar(value: Any, key: Key, argument: str) -> Any:
    """Convert a sample's value to a Python number or string. Raise an InputError for NaN or other types.

    The error names the sample's `key`, and the setting `argument` that asked for that key.
    """
    scalar = as_scalar(value)
    is_nan = scalar != scalar
    if scalar is None or is_nan:
        kind = "NaN" if is_nan else type(value).__name__
        raise InputError(f"`{argument}`: `{key}` must be one number or text in each sample, not {kind}")
    return scalar
