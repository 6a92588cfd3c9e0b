"""Datasets made of other datasets."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from concern.roles import Dataset


class DatasetView(ABC):
    """A dataset that passes each index on to one of `datasets`."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.datasets = datasets
        self.collate: Any = getattr(datasets[0], "collate", None)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, index: int) -> tuple[Any, int]:
        """The dataset that holds this sample, and the sample's index in it."""

    @property
    def lengths(self) -> list[int] | None:
        """Each sample's, for `LengthBatches`, if all the datasets list theirs."""
        listed: dict[int, Any] = {id(one): getattr(one, "lengths", None) for one in self.datasets}
        if any(np.shape(listed[id(one)]) != (len(one),) for one in self.datasets):
            return None
        return [listed[id(one)][place] for one, place in map(self.locate, range(len(self)))]

    def __getitem__(self, index: int) -> Any:
        dataset, inner = self.locate(index)
        return dataset[inner]

    def draw_sample(self, index: int, rng: np.random.Generator) -> Any:
        dataset, inner = self.locate(index)
        return dataset.draw_sample(inner, rng) if hasattr(dataset, "draw_sample") else dataset[inner]

    def draw_uint8_sample(self, index: int, rng: np.random.Generator) -> Any:
        dataset, inner = self.locate(index)
        if hasattr(dataset, "draw_uint8_sample"):
            return dataset.draw_uint8_sample(inner, rng)
        return self.draw_sample(index, rng)


def innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that holds this sample, under any views, and the sample's index in it."""
    while isinstance(dataset, DatasetView):
        dataset, index = dataset.locate(index)
    return dataset, index


class JoinedDataset(DatasetView):
    """Several datasets, one after another.

    Args:
        datasets: Their samples must have the same form.
    """

    def __init__(self, datasets: Annotated[Sequence[Dataset], Field(min_length=1)]) -> None:
        super().__init__(datasets)
        self.starts = [0, *accumulate(map(len, datasets))]
        if hasattr(self.collate, "joined"):  # it knows something of its dataset, such as the characters
            self.collate = self.collate.joined([getattr(one, "collate", None) for one in datasets])

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[Any, int]:
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError past the end
        which = bisect.bisect_right(self.starts, index) - 1
        return self.datasets[which], index - self.starts[which]
