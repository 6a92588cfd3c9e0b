"""Tokenizing the text columns of a Hugging Face dataset."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import PositiveInt

from concern.config.markers import Role
from concern.errors import InputError
from concern.roles import Stream
from data.files.defaults import DefaultChoices
from data.loading.hugging_face import copy_stages, is_hugging_face_instance, refuse_several_splits
from data.row_origin import RowOrigin, SkippedRow
from data.text.cells import (
    LABEL_COLUMNS,
    columns_of,
    convert_label,
    is_changed_by_reading,
    require_column,
    require_text,
    with_columns,
)

log = logging.getLogger("labrig")

# These columns exist only while a dataset is tokenized: a row's index in its source, and whether it was cut.
ROW_COLUMN, CUT_COLUMN = "labrig_row", "labrig_is_cut"
NO_TOKENS = "it has no tokens"
SEARCHED_ROWS = 100  # This many rows show whether a dataset's texts have an end token.


def tokenize_rows(
    dataset: Annotated[Stream, Role("dataset")],
    tokenizer: Callable[..., Any],
    text: str = "text",
    text_pair: str | None = None,
    text_target: str | None = None,
    max_length: PositiveInt | None = None,
    keep: Sequence[str] | None = None,
    label: str | None = None,
    label_names: Sequence[str] | None = None,
    add_end_token: bool | None = None,
) -> Any:
    """Return a Hugging Face dataset with its text replaced by tokens. Rows without a token are dropped.

    The log counts the rows that are dropped or cut.

    Args:
        dataset: What `datasets.load_dataset` or `datasets.load_from_disk` gives, indexed or streaming.
        tokenizer: A tokenizer from transformers.
        text: The column to tokenize.
        text_pair: A column with a second text.
        text_target: A column whose tokens become the `labels`.
        max_length: A longer row is cut to this many tokens. By default it is the tokenizer's limit.
        keep: The other columns to keep. By default only `label` or `labels` is kept.
        label: The column of labels, if it has another name. It is renamed to `label`.
        label_names: The values that occur in the label column. The first becomes class 0, and so on.
        add_end_token: Whether to end each text that is not cut with the tokenizer's end token, from which a
            language model learns to stop. Training one needs this key, unless its texts have that token.
    """
    rows: Any = dataset
    refuse_several_splits(rows)
    if not is_hugging_face_instance(rows, "Dataset", "IterableDataset"):
        raise InputError(f"`dataset` must be one of Hugging Face's, not a {type(rows).__name__}")
    end_token = getattr(tokenizer, "eos_token_id", None) if add_end_token else None
    if add_end_token and end_token is None:
        raise InputError(
            "`add_end_token` needs a tokenizer with an end token; give the tokenizer an `eos_token`"
        )
    text_arguments = {"text": text, "text_pair": text_pair, "text_target": text_target}
    text_columns = {argument: column for argument, column in text_arguments.items() if column}
    default_label_columns = LABEL_COLUMNS if label_names else ()
    label_columns = (label,) if label else default_label_columns
    typed_columns = list(text_columns.values())
    if any(map(is_changed_by_reading, label_names or ())):
        typed_columns += label_columns
    rows = with_columns(rows, typed_columns, [*label_columns, *(keep or ())])
    columns = columns_of(rows)

    defaults = DefaultChoices()
    usual_label_columns = [column for column in columns if column in LABEL_COLUMNS]
    if label_names and not label:
        label = "labels" if usual_label_columns == ["labels"] else "label"
        defaults.record("label", label)
    if keep is None:
        keep = [] if text_target or label else usual_label_columns
        if keep:
            defaults.record("keep", f"[{', '.join(keep)}]")
    defaults.announce("the dataset of tokenize_rows")

    # This maps each column of the result, other than the tokens, to the column that it is copied from.
    source_columns = {column: column for column in keep if column != label}
    if label and (text_target or source_columns.keys() & LABEL_COLUMNS):
        raise InputError(f"`{label}` holds the labels, so `text_target` and `keep` cannot give others")
    if label_names and len(set(label_names)) < len(label_names):
        raise InputError("`label_names` has a name twice")
    if label:
        source_columns["label"] = label
    for argument, column in text_columns.items():
        require_column(column, columns, argument)
    for column in source_columns.values():
        require_column(column, columns, "label" if column == label else "keep")

    batch_arguments: dict[str, Any] = {
        "tokenizer": tokenizer,
        "text_columns": text_columns,
        "max_length": max_length,
        "source_columns": source_columns,
        "label_numbers": {name: number for number, name in enumerate(label_names or ())},
        "end_token": end_token,
    }
    dropped_columns = [column for column in columns if source_columns.get(column) != column]
    tokenize = partial(tokenize_batch, **batch_arguments)
    tally = RowTally(max_length, length_limit(tokenizer, max_length))
    classes = tuple(label_names or ())
    missing_token = getattr(tokenizer, "eos_token_id", None) if add_end_token is None else None
    if is_hugging_face_instance(rows, "IterableDataset"):
        result = rows.map(
            partial(tokenize_streamed, tokenize, tally), batched=True, remove_columns=dropped_columns
        )
        RowOrigin(
            rows, None, partial(find_skipped_in_stream, rows, tokenize), classes, missing_token
        ).attach_to(result)
        return result

    # `try_original_type` would cast the new label numbers back to the label column's original type.
    result = rows.map(
        tokenize_batch,
        batched=True,
        remove_columns=dropped_columns,
        fn_kwargs=batch_arguments,
        with_indices=True,
        try_original_type=not label,
    )
    if not len(result):
        raise InputError(f"no row has a token in the column `{text}`")
    kept_rows = result.data.column(ROW_COLUMN).to_numpy()
    tally.add(len(rows), len(kept_rows), int(result.data.column(CUT_COLUMN).to_numpy().sum()))
    tally.log_counts("rows")
    result = result.remove_columns([ROW_COLUMN, CUT_COLUMN])
    if missing_token is not None:
        first_rows = result.data.column("labels" if text_target else "input_ids")[:SEARCHED_ROWS].to_pylist()
        if tally.cut == len(kept_rows) or any(missing_token in ids[1:] for ids in first_rows):
            missing_token = None
    find_skipped = partial(rows_other_than, kept_rows, len(rows))
    RowOrigin(rows, kept_rows, find_skipped, classes, missing_token).attach_to(result)
    return result


class RowTally:
    """Counts the rows that tokenizing drops as empty or truncates, for the log.

    Args:
        max_length: The key `max_length` of `tokenize_rows`.
        limit: The number of tokens to which a row is cut, whether the user or the tokenizer sets it.
    """

    def __init__(self, max_length: int | None, limit: float) -> None:
        """Start counting dropped and truncated rows. `limit` is `max_length` or the tokenizer's limit."""
        self.max_length = max_length
        self.limit = limit
        self.rows = self.dropped = self.cut = 0
        self.rows_at_last_log = 0

    def add(self, rows: int, kept: int, cut: int) -> None:
        """Count `rows` more tokenized rows, of which `kept` have tokens and `cut` were truncated."""
        self.rows += rows
        self.dropped += rows - kept
        self.cut += cut

    def log_counts(self, noun: str) -> None:
        """Log how many rows were dropped or truncated, if any. `noun` is such as "rows read so far"."""
        if self.dropped or self.cut:
            self.rows_at_last_log = self.rows
        total = f"{self.rows:,} {noun}"
        if self.dropped:
            log.info(f"tokenize_rows dropped {self.dropped:,} of {total}, which have no tokens")
        message = f"tokenize_rows cut {self.cut:,} of {total} to {self.limit} tokens"
        if self.cut and self.max_length:
            log.info(f"{message}, which is `max_length`")
        elif self.cut:
            log.warning(f"{message}, which is the tokenizer's limit; set `max_length` to choose the length")


def length_limit(tokenizer: Any, max_length: int | None) -> float:
    """Return the number of tokens to which a row is truncated, or infinity if there is no limit."""
    return max_length or getattr(tokenizer, "model_max_length", math.inf)


def tokenize_streamed(tokenize: Callable[..., Any], tally: RowTally, rows: Any) -> dict[str, list[Any]]:
    """Tokenize a batch of a streaming dataset's rows, and count the dropped and truncated ones in `tally`.

    The counts are logged each time the number of rows read has grown tenfold. Errors give no row numbers,
    since each worker would count from 0.
    """
    count = len(next(iter(rows.values())))
    result = tokenize(rows)
    tally.add(count, len(result.pop(ROW_COLUMN)), sum(result.pop(CUT_COLUMN)))
    if tally.rows >= 10 * tally.rows_at_last_log:
        tally.log_counts("rows read so far")
    return result


def rows_other_than(kept_rows: np.ndarray, count: int) -> Iterator[SkippedRow]:
    """Yield `(row index, reason)` for each of `count` rows that tokenizing dropped: all but `kept_rows`."""
    for row in np.setdiff1d(np.arange(count), kept_rows).tolist():
        yield row, NO_TOKENS


def find_skipped_in_stream(stream: Any, tokenize: Callable[..., Any]) -> Iterator[SkippedRow]:
    """Yield `(row index, reason)` for each row of a Hugging Face stream that gives no tokens.

    A copy of the stream is read and tokenized to find them.
    """
    start = 0
    for rows in copy_stages(stream).iter(batch_size=1000):
        count = len(next(iter(rows.values())))
        for row, reason in rows_other_than(np.array(tokenize(rows)[ROW_COLUMN]), count):
            yield start + row, reason
        start += count


def tokenize_batch(
    rows: Any,
    indices: Sequence[int] = (),
    *,
    tokenizer: Callable[..., Any],
    text_columns: dict[str, str],
    max_length: int | None,
    source_columns: dict[str, str],
    label_numbers: dict[str, int],
    end_token: int | None,
) -> dict[str, list[Any]]:
    """Tokenize a batch of rows for `datasets`' `map`, and convert its labels to numbers.

    The result has a list of values for each column. Rows that give no token are dropped. ROW_COLUMN has
    the index of each remaining row, and CUT_COLUMN says whether it was cut.

    Args:
        rows: The batch, as a list of values for each column.
        indices: The index of each row in its dataset, for error messages. It is empty for a streaming
            dataset.
        tokenizer: A tokenizer from transformers.
        text_columns: The column for each of the tokenizer's arguments, such as `text` and `text_pair`.
        max_length: A longer row is truncated to this many tokens. None means the tokenizer's limit.
        source_columns: Maps each result column other than the tokens to the column of `rows` to copy.
        label_numbers: The class number for each label name. It is empty if the labels are numbers already.
        end_token: The token to append to each text, or None to append none.
    """

    def convert_column(column: str, convert: Callable[[Any], Any]) -> list[Any]:
        """Apply `convert` to each value in a column. If it raises an InputError, add the row and column."""
        values = []
        for position, value in enumerate(rows[column]):
            try:
                values.append(convert(value))
            except InputError as error:
                row = f"row {indices[position] + 1}" if indices else "a row"
                text = rows[text_columns["text"]][position]
                raise InputError(f"in {row} ({text!r:.40}), the column `{column}` {error}") from None
        return values

    texts = {argument: convert_column(column, require_text) for argument, column in text_columns.items()}
    result = {}
    for name, column in source_columns.items():
        if name in LABEL_COLUMNS:
            result[name] = convert_column(column, lambda value: convert_label(value, label_numbers))
        else:
            result[name] = rows[column]
    tokens = dict(tokenizer(**texts, truncation=True, max_length=max_length))
    result |= tokens
    result[ROW_COLUMN] = list(indices or range(len(tokens["input_ids"])))
    limit = length_limit(tokenizer, max_length)
    result[CUT_COLUMN] = find_cut_rows(tokenizer, texts, tokens, limit)
    if end_token is not None:
        append_end_token(tokens, end_token, limit)
    filled_positions = [position for position, ids in enumerate(result["input_ids"]) if ids]
    return {name: [values[position] for position in filled_positions] for name, values in result.items()}


def append_end_token(tokens: dict[str, Any], end_token: int, limit: float) -> None:
    """Append `end_token` to each row of a tokenizer's result that has room for it and does not end with it.

    The token goes to the `labels` if there are any, since the model learns to write those.
    """
    name = "labels" if "labels" in tokens else "input_ids"
    # A column such as the attention mask has a value for each input token, and repeats its last one.
    parallel_names = [] if name == "labels" else tokens.keys() - {name}
    for row, ids in enumerate(tokens[name]):
        if 0 < len(ids) < limit and ids[-1] != end_token:
            ids.append(end_token)
            for parallel_name in parallel_names:
                tokens[parallel_name][row].append(tokens[parallel_name][row][-1])


def find_cut_rows(
    tokenizer: Callable[..., Any], texts: dict[str, list[str]], tokens: dict[str, Any], limit: float
) -> list[bool]:
    """Return for each row whether the tokenizer truncated its `texts` to make its `tokens`.

    A row that has exactly `limit` tokens may be whole, so those rows are tokenized again without a limit.
    """
    names = [name for name in ("input_ids", "labels") if name in tokens]
    is_cut = [False] * len(tokens["input_ids"])
    full_rows = [row for row in range(len(is_cut)) if any(len(tokens[name][row]) >= limit for name in names)]
    if full_rows:
        full_texts = {argument: [values[row] for row in full_rows] for argument, values in texts.items()}
        whole = tokenizer(**full_texts, truncation=False, verbose=False)
        for position, row in enumerate(full_rows):
            is_cut[row] = any(len(whole[name][position]) > len(tokens[name][row]) for name in names)
    return is_cut
