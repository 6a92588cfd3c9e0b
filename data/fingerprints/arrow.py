"""Hashing the rows of a Hugging Face dataset, straight from its Arrow table."""

from typing import Any

import numpy as np

from data.fingerprints.columns import MAX_BYTES, PARTIAL_ITEMS, Column, ColumnReader
from data.fingerprints.fingerprint import MAX_KEYED_SAMPLES
from data.fingerprints.keys import Keys, key_of_bytes, row_keys, segment_keys, spread

ROWS_PER_BATCH = 2048


def read_table(dataset: Any, reader: ColumnReader) -> list[Column]:
    """Return a Column for each column of a Hugging Face Dataset. Of a huge one, only some rows count."""
    table = dataset.with_format("arrow")
    columns = []
    for name in sorted(dataset.column_names):
        rows = table.select_columns(name)
        size = dataset.data.column(name).nbytes * len(dataset) // max(dataset.data.num_rows, 1)
        is_partial = size > MAX_BYTES or len(dataset) > MAX_KEYED_SAMPLES
        if is_partial:
            count = min(PARTIAL_ITEMS, MAX_BYTES // 8 * len(dataset) // max(size, 1) + 1)
            rows = rows.select(spread(len(dataset), count), keep_in_memory=True)
        parts = [read_values(batch[name].combine_chunks(), reader) for batch in rows.iter(ROWS_PER_BATCH)]
        column = Column(np.concatenate([part.keys for part in parts]), is_partial=is_partial)
        for number, part in enumerate(parts):
            column.is_content |= part.is_content
            column.paths += part.paths
            column.path_rows += [number * ROWS_PER_BATCH + row for row in part.path_rows]
        columns.append(column)
    return columns


def read_values(values: Any, reader: ColumnReader) -> Column:
    """Return the Column of an Arrow array."""
    import pyarrow as pa  # type: ignore[import-untyped]

    if (keys := keys_of_numbers(values)) is not None:
        is_label = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
        return Column(keys, is_content=not is_label)
    items = values.to_pylist()
    if pa.types.is_struct(values.type) and {field.name for field in values.type} == {"bytes", "path"}:
        # This is how the library stores an image or a sound: either its bytes, or else its file's path.
        items = [item and (key_of_bytes(item["bytes"]) if item["bytes"] else item["path"]) for item in items]
    column = reader.read_items(items)
    column.is_content = True  # The table has the whole sample, so even a single word is not just its name.
    return column


def keys_of_numbers(values: Any) -> Keys | None:
    """Return a key for each item of an Arrow array of numbers or nested lists of them, or else None."""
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
