"""Splitting the output for a batch into one record (a dict of results) per sample."""

import logging
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concern.errors import InputError
from concern.nested import KeyPath, named_children
from data.row_origin import skipped_rows
from experiment.inference.names import name_for_path
from experiment.inference.trained import LoadedModel

log = logging.getLogger("labrig")

Record = dict[str, Any]

IDENTIFYING_KEYS = ("filename", "id")
RECORDS_ADVICE = "or give the representer or the model a method `records(batch, output)`"


class RecordMaker:
    """Makes one dict of results per sample, with the user's method `records` or by splitting the output.

    Attributes:
        batch_sizes: The sizes of the batches whose output this class split itself, without the user's method.
        list_decisions: For each list in the output, by key path, the last answer of `is_list_of_batches`.
    """

    def __init__(self, trained: LoadedModel, class_names: tuple[str, ...] = ()) -> None:
        """Look up the user's `records` method, if there is one, which splits a batch's output by sample.

        A classifier's `class_names` reach that method as the batch's `classes`.
        """
        self.class_names = class_names
        # With a representer, the model's `records` is not used, since it expects the raw prediction.
        self.users_method = getattr(trained.representer or trained.module, "records", None)
        self.list_decisions: dict[KeyPath, bool] = {}
        self.batch_sizes: set[int] = set()

    def __call__(self, batch: Any, output: Any, count: int) -> list[Record]:
        """Return the records of a batch of `count` samples, with any `filename` and `id` of each sample."""
        if self.users_method:
            records = list(self.users_method(self.with_class_names(batch, output), output))
            if len(records) != count or not all(isinstance(record, Mapping) for record in records):
                raise InputError(f"`records` must give a dict for each of the batch's {count} samples")
        else:
            self.batch_sizes.add(count)
            records = [{"output": row} for row in self.split(output, count, ())]
        for key in reversed(IDENTIFYING_KEYS):
            values: Any = batch.get(key) if isinstance(batch, Mapping) else None
            if length_of(values) == count:
                records = [{key: value, **record} for value, record in zip(values, records, strict=True)]
        return [to_plain(record) for record in records]

    def with_class_names(self, batch: Any, output: Any) -> Any:
        """Return a dict batch with `class_names` as its `classes`, if `output` has a logit for each name.

        Any other batch is returned unchanged. A wrong number of names gets one warning.
        """
        has_logits = isinstance(output, Tensor) and output.ndim == 2
        if not (self.class_names and has_logits and isinstance(batch, dict)):
            return batch
        if len(self.class_names) != output.shape[1]:
            log.warning(
                f"the class names are not used, since the model has {output.shape[1]} classes and `classes` "
                f"names {len(self.class_names)}; list one name for each with "
                "`task: {class: classification, classes: […]}`"
            )
            self.class_names = ()
            return batch
        return batch | {"classes": self.class_names}

    def split(self, value: Any, count: int, path: KeyPath) -> list[Any]:
        """Split a value of the model's output along the batch dimension, into `count` per-sample values.

        Dicts, tuples and lists of batched tensors are split recursively. Any other array or list must have
        one row per sample. `path` is the value's key path in the output.
        """
        if value is None:
            return [None] * count
        if (fields := named_children(value)) is not None:
            columns = {key: self.split(part, count, (*path, key)) for key, part in fields.items()}
            return [{key: column[row] for key, column in columns.items()} for row in range(count)]
        if isinstance(value, tuple) or (
            isinstance(value, list) and self.is_list_of_batches(value, count, path)
        ):
            parts = [self.split(part, count, (*path, index)) for index, part in enumerate(value)]
            return [[part[row] for part in parts] for row in range(count)]
        if length_of(value) == count:
            return list(to_plain(value))
        if count == 1:  # The model may have squeezed the batch's axis away.
            return [value]
        form = (
            f"the shape {tuple(value.shape)}"
            if hasattr(value, "shape")
            else f"the type {type(value).__name__}"
        )
        raise InputError(
            f"`{name_for_path(path, 'output')}` has {form}, with no row for each of {count} samples; "
            f"put the samples first, {RECORDS_ADVICE}"
        )

    def is_list_of_batches(self, items: list[Any], count: int, path: KeyPath) -> bool:
        """Return whether a list in the output has batched tensors, rather than one item per sample.

        The outputs of several heads are such a list. `count` is the batch size, and `path` is the list's key
        path in the output. A list of `count` tensors with `count` rows each is ambiguous, so the answer for
        an earlier batch is reused. Without an earlier answer, raise InputError, unless `count` is 1.
        """
        could_be_batches = bool(items) and all(
            isinstance(item, Tensor) and length_of(item) == count for item in items
        )
        if not (could_be_batches and len(items) == count):
            self.list_decisions[path] = could_be_batches
        elif count > 1 and path not in self.list_decisions:
            raise InputError(
                f"`{name_for_path(path, 'output')}` lists {count} tensors of {count} rows, so either could "
                f"be the samples; choose another --batch-size, {RECORDS_ADVICE}"
            )
        return self.list_decisions.get(path, False)


class RowWriter:
    """Writes the records of a dataset's samples, each with the `index` of its row in the dataset's file.

    A row that the dataset left out gets a record with the reason under `skipped`, so that line n of the
    output belongs to row n of the file.

    Args:
        write: Writes one record.
        dataset: The dataset whose samples are predicted, in order.
    """

    def __init__(self, write: Callable[[Record], object], dataset: Any) -> None:
        self.write = write
        self.skipped = skipped_rows(dataset)
        self.next_skipped = next(self.skipped, None)
        self.row = 0

    def __call__(self, record: Record) -> None:
        """Write the record of the next sample."""
        self.write_skipped()
        self.write({"index": self.row, **record})
        self.row += 1

    def write_skipped(self) -> None:
        """Write a record for each left-out row before the next sample. Call this after the last one too."""
        while self.next_skipped and self.next_skipped[0] == self.row:
            self.write({"index": self.row, "skipped": self.next_skipped[1]})
            self.row += 1
            self.next_skipped = next(self.skipped, None)


def length_of(value: Any) -> int | None:
    """Return the number of rows of a tensor, an array, a list or a tuple, or None for any other value."""
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
    return len(value) if is_array or isinstance(value, list | tuple) else None


def to_plain(value: Any) -> Any:
    """Convert a nested value to built-in Python types and real NumPy arrays, which can be sent between ranks.

    Tensors move to the CPU, and complex numbers get a last axis of (real, imaginary). Raise InputError for a
    type that cannot be written as JSON.
    """
    if isinstance(value, Tensor):
        tensor = value.detach().cpu().to_dense()
        value = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "c":
            return np.stack([value.real, value.imag], -1)
        return value if value.ndim and value.dtype.kind in "biuf" else to_plain(value.tolist())
    if (fields := named_children(value)) is not None:
        return {str(key): to_plain(part) for key, part in fields.items()}
    if isinstance(value, list | tuple):
        return [to_plain(part) for part in value]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"the output holds a {type(value).__name__}, which JSON cannot; convert it, {RECORDS_ADVICE}"
    )
