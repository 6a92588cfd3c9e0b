"""Finding what a dataset is made of: the datasets that it wraps, its transforms and their settings."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset

from concern.attributes import PathAndValue, held_objects, walk_objects
from concern.code_origin import is_library_instance
from data.combined import DatasetView

MAX_OBJECTS = 2000  # A walk through a dataset's attributes stops after this many objects.


def wrapped_datasets(dataset: Any) -> list[Any]:
    """Return the datasets directly inside a wrapper such as Subset or ConcatDataset, or [] for any other."""
    if isinstance(dataset, DatasetView | ConcatDataset | ChainDataset):
        return list(dataset.datasets)
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return []


def all_datasets_in(dataset: Any) -> list[Any]:
    """Return the dataset, followed by all the datasets that it wraps, at any depth."""
    datasets = [dataset]
    for wrapped in wrapped_datasets(dataset):
        datasets += all_datasets_in(wrapped)
    return datasets


def outermost_with_method(method: str, dataset: Any) -> list[Any]:
    """Return the datasets on which to call `method`, such as "set_epoch", each once.

    That is `dataset` itself if it has the method. Otherwise the search goes on in the datasets that it wraps,
    so the dataset inside a torch Subset still gets the call.
    """
    if callable(getattr(dataset, method, None)):
        return [dataset]
    datasets = [
        inner for wrapped in wrapped_datasets(dataset) for inner in outermost_with_method(method, wrapped)
    ]
    return list({id(inner): inner for inner in datasets}.values())


def is_hugging_face_stream(value: Any) -> bool:
    """Return whether the value is a Hugging Face `IterableDataset`, without importing that library."""
    return is_library_instance(value, "datasets", "IterableDataset")


def direct_children(path: str, parent: Any) -> Iterable[PathAndValue]:
    """Return `(path, value)` for each attribute or item of `parent`, whose own path is `path`.

    This is one step of the walk through a dataset. A Hugging Face IterableDataset is treated as having no
    children: its inner objects look like iterable datasets, but are private to that library.
    """
    return () if is_hugging_face_stream(parent) else held_objects(path, parent)


def reachable_objects(
    *roots: Any, held_by: Callable[[str, Any], Iterable[PathAndValue]] = direct_children
) -> Iterator[PathAndValue]:
    """Yield `(path, object)` for the roots and all that their attributes and items lead to, breadth first.

    This finds the transforms, inner datasets and random generators of a dataset or a sampler. A path looks
    like `Crops.flip`. `held_by` lists the direct children of one object.

    The random generators of a user's sampler are seeded from these paths, so a change to their format would
    change the order of samples.
    """
    return walk_objects([(type(root).__name__, root) for root in roots], held_by, max_objects=MAX_OBJECTS)


def iterators_in(dataset: Any) -> dict[int, str]:
    """Find the open iterators inside a dataset, and return `{id(iterator): attribute path}`.

    These include Python generators and files open for reading. Reading consumes them, so a dataset that has
    one cannot safely be read by a worker or by two loaders.
    """
    return {id(value): path for path, value in reachable_objects(dataset) if is_used_up_by_reading(value)}


def is_used_up_by_reading(value: Any) -> bool:
    """Return whether the value is an iterator. A file counts only while it is open for reading."""
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    return isinstance(value, Iterator)
