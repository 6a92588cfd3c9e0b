"""Noticing the samples that a collate function leaves out of a batch, because they are or hold None."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from concern.code_origin import is_labrig_file
from concern.nested import leaves
from concern.roles import Collator
from concern.seeding import preserving_generators


class Thinned(NamedTuple):
    """A collated batch that lacks some of its samples.

    Args:
        content: The batch. If no sample is left, it holds another sample as a placeholder, of weight 0.
        dropped: The offsets of the missing samples among those that were collated.
    """

    content: Any
    dropped: list[int]


def may_drop_samples(collate: Any) -> bool:
    """Return whether a collate function may leave samples out. Those of labrig and torch never do."""
    collate = inspect.unwrap(collate)
    code = getattr(collate, "__code__", None) or getattr(type(collate).__call__, "__code__", None)
    is_labrigs = code is not None and is_labrig_file(code.co_filename)
    return not (is_labrigs or str(getattr(collate, "__module__", "")).startswith(("torch.", "transformers.")))


def collate_counting(
    collate: Collator, samples: list[Any], spare_samples: Callable[[], Iterable[Any]]
) -> Any:
    """Return the collated samples, as a Thinned if the collate function has left some out.

    `spare_samples` yields other samples of the data, in case a placeholder is needed.
    """
    dropped = [offset for offset, sample in enumerate(samples) if lacks_data(sample)]
    if not dropped:
        return collate(samples)
    if len(dropped) == len(samples):
        return collate_suspects(collate, samples, spare_samples)
    content = collate(samples)
    sizes = row_counts(content)
    # The batch's lengths tell whether those samples were dropped. The function may instead have replaced
    # them, and a field of None may be only a missing label.
    fits_rest, fits_all = len(samples) - len(dropped) in sizes, len(samples) in sizes
    if any(sample is None for sample in samples):
        is_thinned = fits_rest or not fits_all
    else:
        is_thinned = fits_rest and not fits_all
        if is_thinned and len(dropped) in sizes:  # Those samples may have tensors of their own.
            is_thinned = has_shapes_of(content, collate, list(filterfalse(lacks_data, samples)))
    return Thinned(content, dropped) if is_thinned and content is not None else content


def collate_suspects(
    collate: Collator, samples: list[Any], spare_samples: Callable[[], Iterable[Any]]
) -> Any:
    """Collate samples that all lack data. If that gives no batch, return a Thinned with a placeholder.

    The placeholder is a spare sample that has data. If adding it gives no batch either, the collate function
    does not simply drop such samples, so its result or its error for `samples` is passed on.
    """
    with suppress(Exception):
        content = collate(samples)
        if content is not None and set(row_counts(content)) != {0} and list(leaves(content)):
            return content
    for spare_sample in spare_samples():
        if not lacks_data(spare_sample):
            with suppress(Exception):
                if (content := collate([*samples, spare_sample])) is not None:
                    return Thinned(content, list(range(len(samples))))
            break
    return collate(samples)


def has_shapes_of(content: Any, collate: Collator, samples: list[Any]) -> bool:
    """Return whether collating just these samples gives tensors of the lengths that `content` has."""
    try:
        with preserving_generators():
            return row_counts(collate(samples)) == row_counts(content)
    except Exception:  # The function needs the other samples.
        return False


def lacks_data(sample: Any) -> bool:
    """Return whether a sample is None, or has None as one of its fields."""
    if isinstance(sample, tuple | dict):
        for field in sample.values() if isinstance(sample, Mapping) else sample:
            if field is None:
                return True
    return sample is None


def row_counts(content: Any) -> list[int]:
    """Return the lengths of the first axes of a batch's tensors and arrays."""
    return [len(leaf) for _, leaf in leaves(content) if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim]
