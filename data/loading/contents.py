"""Finding what a dataset is made of: the datasets that it wraps, its transforms and their settings."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset

from concern.attributes import PathAndValue, held_objects, walk_objects
from concern.code_origin import is_library_instance
from data.combined import DatasetView

MAX_OBJECTS = 2000


def wrapped_by(dataset: Any) -> list[Any]:
    """Return the datasets directly inside one of labrig's or torch's wrappers. Any other dataset has none."""
    if isinstance(dataset, DatasetView | ConcatDataset | ChainDataset):
        return list(dataset.datasets)
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return []


def with_wrapped(dataset: Any) -> list[Any]:
    """Return the dataset, followed by all the datasets that it wraps, at any depth."""
    datasets = [dataset]
    for wrapped in wrapped_by(dataset):
        datasets += with_wrapped(wrapped)
    return datasets


def outermost_with(method: str, dataset: Any) -> list[Any]:
    """Return the outermost datasets that have the method, among `dataset` and those it wraps, each once."""
    if callable(getattr(dataset, method, None)):
        return [dataset]
    datasets = [inner for wrapped in wrapped_by(dataset) for inner in outermost_with(method, wrapped)]
    return list({id(inner): inner for inner in datasets}.values())


def is_hugging_face_stream(value: Any) -> bool:
    return is_library_instance(value, "datasets", "IterableDataset")


def held_by_dataset_part(path: str, part: Any) -> Iterable[PathAndValue]:
    """Return the path and value of each object directly inside a part of a dataset.

    A Hugging Face stream is not looked into: its stages look like streams, but are private to that library.
    """
    return () if is_hugging_face_stream(part) else held_objects(path, part)


def contents(
    *roots: Any, held_by: Callable[[str, Any], Iterable[PathAndValue]] = held_by_dataset_part
) -> Iterator[PathAndValue]:
    """Yield the roots and the objects that they hold, nearest first, each after a path such as `Crops.flip`.

    The generators of a user's sampler are seeded from these paths, so their spelling decides a run's order.
    """
    return walk_objects([(type(root).__name__, root) for root in roots], held_by, max_objects=MAX_OBJECTS)


def iterators_in(dataset: Any) -> dict[int, str]:
    """Return the path of each generator, readable file and other iterator in a dataset, under its id."""
    return {id(part): path for path, part in contents(dataset) if is_used_up_by_reading(part)}


def is_used_up_by_reading(value: Any) -> bool:
    """Return whether the value is an iterator. A file is one only while it is open for reading."""
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    return isinstance(value, Iterator)
