"""Hashing the rows of a Hugging Face dataset, straight from its Arrow table."""

from typing import Any

import numpy as np

from data.fingerprints.columns import MAX_BYTES, PARTIAL_ITEMS, Column, ColumnReader
from data.fingerprints.fingerprint import MAX_KEYED_SAMPLES
from data.fingerprints.keys import Keys, key_of_bytes, row_keys, segment_keys, spread

ROWS_PER_BATCH = 2048


def read_table(dataset: Any, reader: ColumnReader) -> list[Column]:
    """Hash each column of a Hugging Face Dataset row by row, for the dataset's fingerprint.

    If a column is huge, only some evenly spaced rows of it are hashed.
    """
    table = dataset.with_format("arrow")
    columns = []
    for name in sorted(dataset.column_names):
        rows = table.select_columns(name)
        size = dataset.data.column(name).nbytes * len(dataset) // max(dataset.data.num_rows, 1)
        is_partial = size > MAX_BYTES or len(dataset) > MAX_KEYED_SAMPLES
        if is_partial:
            count = min(PARTIAL_ITEMS, MAX_BYTES // 8 * len(dataset) // max(size, 1) + 1)
            rows = rows.select(spread(len(dataset), count), keep_in_memory=True)
        batch_columns = [
            read_values(batch[name].combine_chunks(), reader) for batch in rows.iter(ROWS_PER_BATCH)
        ]
        column = Column(
            np.concatenate([batch_column.keys for batch_column in batch_columns]), is_partial=is_partial
        )
        for number, batch_column in enumerate(batch_columns):
            column.is_content |= batch_column.is_content
            column.paths += batch_column.paths
            column.path_rows += [number * ROWS_PER_BATCH + row for row in batch_column.path_rows]
        columns.append(column)
    return columns


def read_values(values: Any, reader: ColumnReader) -> Column:
    """Return a Column with the hash of each item of an Arrow array, and the files that the items name."""
    import pyarrow as pa  # type: ignore[import-untyped]

    if (keys := keys_of_numbers(values)) is not None:
        is_label = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
        return Column(keys, is_content=not is_label)
    items = values.to_pylist()
    if pa.types.is_struct(values.type) and {field.name for field in values.type} == {"bytes", "path"}:
        # Hugging Face stores an image or a sound either as bytes or as the path of its file.
        items = [item and (key_of_bytes(item["bytes"]) if item["bytes"] else item["path"]) for item in items]
    column = reader.read_items(items)
    # The table contains whole samples, so even a single word is real data and not merely a sample's id.
    column.is_content = True
    return column


def keys_of_numbers(values: Any) -> Keys | None:
    """Return a hash for each item of an Arrow array of numbers, or of nested lists of numbers.

    This is the fast, vectorised path. Return None if the array is empty, has nulls or has another type.
    """
    import pyarrow as pa

    kind = values.type
    if values.null_count or not len(values):
        return None
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return row_keys(values.to_numpy(zero_copy_only=False).astype(np.int64))
    if pa.types.is_floating(kind):
        return row_keys(values.to_numpy(zero_copy_only=False))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item_keys = keys_of_numbers(values.flatten())
        ends = values.offsets.to_numpy().astype(np.int64)
        return None if item_keys is None else segment_keys(item_keys, ends - ends[0])
    return None
