"""Datasets that are made of other datasets."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from concern.roles import Collator, Dataset
from data.dataset_interface import collate_of, lengths_of
from data.drawing import draw_function, loader_generator


class DatasetView(ABC):
    """A dataset that has no samples itself, and forwards each index to one of `datasets`.

    This is the base of SplitDataset and JoinedDataset. It uses the collate function of the first dataset.
    """

    def __init__(self, datasets: Sequence[Any]) -> None:
        """Wrap `datasets`, and adopt the collate function of the first one."""
        self.datasets = datasets
        self.collate: Any = collate_of(datasets[0])

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, index: int) -> tuple[Any, int]:
        """Return the inner dataset that has the sample at `index`, and the sample's index there."""

    def gather(self, values_by_dataset: Sequence[Any]) -> list[Any]:
        """Rearrange per-sample values of the inner datasets, such as labels, into this view's order.

        `values_by_dataset` has a list for each of `datasets`, with a value for each sample of that dataset.
        The result has a value for each sample of this view.
        """
        values_by_id = dict(zip(map(id, self.datasets), values_by_dataset, strict=True))
        return [values_by_id[id(dataset)][index] for dataset, index in map(self.locate, range(len(self)))]

    @property
    def lengths(self) -> list[int] | None:
        """The length of each sample, for `LengthBatches`, or None if an inner dataset has no `lengths`."""
        lengths_by_dataset: list[Any] = [lengths_of(dataset) for dataset in self.datasets]
        for dataset, lengths in zip(self.datasets, lengths_by_dataset, strict=True):
            if np.shape(lengths) != (len(dataset),):
                return None
        return self.gather(lengths_by_dataset)

    def __getitem__(self, index: int) -> Any:
        """Return the sample at `index`, with the loader's generator if a subclass's method is loading it."""
        if rng := loader_generator.get():
            return self.draw_sample(index, rng)
        dataset, inner_index = self.locate(index)
        return dataset[inner_index]

    def draw_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return the sample at `index` from its inner dataset, with `rng` if that has `draw_sample`."""
        dataset, inner_index = self.locate(index)
        return draw_function(dataset)(inner_index, rng)

    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return a sample as `draw_sample` does, but keep its pixels in uint8 if its dataset can."""
        if type(self).draw_sample is not DatasetView.draw_sample:  # A subclass's override must run.
            return self.draw_sample(index, rng)
        dataset, inner_index = self.locate(index)
        return draw_function(dataset, keeps_uint8=True)(inner_index, rng)


def locate_innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the original dataset of the sample at `index`, and the sample's index in that dataset.

    This unwraps any number of nested SplitDatasets and JoinedDatasets.
    """
    while isinstance(dataset, DatasetView):
        dataset, index = dataset.locate(index)
    return dataset, index


def innermost_datasets(dataset: Any) -> Iterator[Any]:
    """Yield the underlying datasets of `dataset`, recursively unwrapping concatenations and splits.

    A plain dataset yields itself, and None yields nothing.
    """
    if isinstance(dataset, DatasetView):
        for inner in dataset.datasets:
            yield from innermost_datasets(inner)
    elif dataset is not None:
        yield dataset


class JoinableCollator(ABC):
    """A collate function that depends on its whole dataset, for example on the characters in its labels.

    A JoinedDataset cannot simply use such a function from its first dataset, so it calls `join`.
    """

    @abstractmethod
    def join(self, collators: Sequence[Collator | None]) -> Collator:
        """Return the collate function for a JoinedDataset whose datasets have these `collators`."""


class JoinedDataset(DatasetView):
    """Several datasets, one after another.

    Args:
        datasets: The datasets to join. Their samples must have the same form.
    """

    def __init__(self, datasets: Annotated[Sequence[Dataset], Field(min_length=1)]) -> None:
        """Concatenate the datasets, and combine their collate functions if those support it."""
        super().__init__(datasets)
        self.starts = [0, *accumulate(map(len, datasets))]
        if isinstance(self.collate, JoinableCollator):
            self.collate = self.collate.join([collate_of(dataset) for dataset in datasets])

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[Any, int]:
        """Return the joined dataset that has the sample at `index`, and the sample's index there."""
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError past the end.
        position = bisect.bisect_right(self.starts, index) - 1
        return self.datasets[position], index - self.starts[position]
