"""Making small batches out of the samples of a collated batch, for dry runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concern.nested import KeyPath, children_of, is_named_tuple, leaves, replace_at
from concern.tensors import map_tensors, tensors_in

Columns = dict[KeyPath, Any]  # the values that have an entry for each sample, by their paths in the batch

CONSTANT_TYPES = (str, bytes, int, float, np.generic, type(None))


class BatchRows:
    """A batch of `size` samples, from which batches of chosen samples can be made.

    Attributes:
        columns: The tensors, arrays and lists that have an entry for each sample, with the samples first.
        is_divisible: False if the batch holds something that may belong to the samples and is no column, such
            as packed sequences or a graph.
    """

    def __init__(self, batch: Any, size: int) -> None:
        self.batch = batch
        self.size = size
        self.columns: Columns = {}
        self.time_first_paths: set[KeyPath] = set()  # These tensors have the samples on their second axis.
        self.is_divisible = True
        for path, value in leaves(batch, self.is_list_of_samples):
            shape = value.shape if isinstance(value, Tensor | np.ndarray) else None
            if self.is_list_of_samples(value) or (shape and shape[0] == size):
                self.columns[path] = value
            elif isinstance(value, Tensor) and value.shape[1:2] == (size,):
                self.columns[path] = value.transpose(0, 1)
                self.time_first_paths.add(path)
            elif not (shape == () or isinstance(value, CONSTANT_TYPES)):
                self.is_divisible = False
        self.is_divisible &= bool(tensors_in(self.columns))

    def is_list_of_samples(self, value: Any) -> bool:
        """Return whether the value is a list with an item for each sample.

        A list of fields, such as `[inputs, targets]`, may happen to have that length too. Each of its items
        then has an entry for each sample.
        """
        if not isinstance(value, list | tuple) or is_named_tuple(value) or len(value) != self.size:
            return False
        return not all(map(self.is_field, value))

    def is_field(self, value: Any) -> bool:
        """Return whether the value has an entry for each sample, or holds a value that does."""
        if isinstance(value, Tensor | np.ndarray):
            return value.shape[:1] == (self.size,)
        if isinstance(value, list | tuple) and len(value) == self.size:
            return True
        children = children_of(value)
        return children is not None and any(map(self.is_field, children.values()))

    def take(self, rows: Sequence[int]) -> Columns:
        """Return the columns of the samples at `rows`. A row beyond the last counts on from the first."""
        rows = [row % self.size for row in rows]
        return {
            path: type(column)(column[row] for row in rows)
            if isinstance(column, list | tuple)
            else column[rows]
            for path, column in self.columns.items()
        }

    def batch_of(self, *parts: Columns) -> Any:
        """Return a batch like the original one, with the samples of all the parts, in new tensors."""
        columns: Columns = {}
        for path, column in self.columns.items():
            pieces = [part[path] for part in parts]
            if isinstance(column, list | tuple):
                columns[path] = type(column)(item for piece in pieces for item in piece)
            elif isinstance(column, np.ndarray):
                columns[path] = np.concatenate(pieces)
            elif path in self.time_first_paths:
                columns[path] = torch.cat([piece.transpose(0, 1) for piece in pieces], 1)
            else:
                columns[path] = torch.cat(pieces)
        return map_tensors(replace_at(self.batch, columns), Tensor.clone)

    def small_batch(self, rows: Sequence[int]) -> Any:
        """Return a copy of the batch with only the samples at `rows`, or with all if it cannot be divided."""
        if self.is_divisible and self.size > len(rows):
            return self.batch_of(self.take(rows))
        return map_tensors(self.batch, Tensor.clone)
