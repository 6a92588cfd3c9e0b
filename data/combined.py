"""Datasets that are made of other datasets."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from concern.roles import Collator, Dataset
from data.dataset_interface import collate_of, draws_samples, draws_uint8_samples, lengths_of


class DatasetView(ABC):
    """A dataset that has no samples itself, and passes each index on to one of `datasets`.

    It collates as the first of them does.
    """

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.datasets = datasets
        self.collate: Any = collate_of(datasets[0])

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, index: int) -> tuple[Any, int]:
        """Return the one of `datasets` that holds this sample, and the sample's index in that dataset."""

    def gather(self, values_by_dataset: Sequence[Any]) -> list[Any]:
        """Return a value for each sample of this view, given a list of values for each of `datasets`."""
        values_by_id = dict(zip(map(id, self.datasets), values_by_dataset, strict=True))
        return [values_by_id[id(dataset)][index] for dataset, index in map(self.locate, range(len(self)))]

    @property
    def lengths(self) -> list[int] | None:
        """The length of each sample, for `LengthBatches`, or None unless all the datasets list theirs."""
        lengths_by_dataset: list[Any] = [lengths_of(dataset) for dataset in self.datasets]
        for dataset, lengths in zip(self.datasets, lengths_by_dataset, strict=True):
            if np.shape(lengths) != (len(dataset),):
                return None
        return self.gather(lengths_by_dataset)

    def __getitem__(self, index: int) -> Any:
        dataset, inner_index = self.locate(index)
        return dataset[inner_index]

    def draw_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return a sample from the dataset that holds it, passing on `rng` if that dataset takes one."""
        dataset, inner_index = self.locate(index)
        return dataset.draw_sample(inner_index, rng) if draws_samples(dataset) else dataset[inner_index]

    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Any:
        """Return a sample as `draw_sample` does, but with its pixels still in uint8 if its dataset can."""
        dataset, inner_index = self.locate(index)
        if draws_uint8_samples(dataset):
            return dataset.draw_uint8_sample(inner_index, rng)
        return self.draw_sample(index, rng)


def locate_innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset that really holds a sample, under any splits and joins, and its index there."""
    while isinstance(dataset, DatasetView):
        dataset, index = dataset.locate(index)
    return dataset, index


class JoinableCollator(ABC):
    """A collate function that knows something about its whole dataset, such as the characters in it."""

    @abstractmethod
    def join(self, collators: Sequence[Collator | None]) -> Collator:
        """Return the collate function for a JoinedDataset whose datasets have these `collators`."""


class JoinedDataset(DatasetView):
    """Several datasets, one after another.

    Args:
        datasets: The datasets to join. Their samples must have the same form.
    """

    def __init__(self, datasets: Annotated[Sequence[Dataset], Field(min_length=1)]) -> None:
        super().__init__(datasets)
        self.starts = [0, *accumulate(map(len, datasets))]
        if isinstance(self.collate, JoinableCollator):
            self.collate = self.collate.join([collate_of(dataset) for dataset in datasets])

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[Any, int]:
        """Return the one of the joined datasets that holds this sample, and the sample's index in it."""
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError past the end.
        position = bisect.bisect_right(self.starts, index) - 1
        return self.datasets[position], index - self.starts[position]
