"""Tokenizing the text columns of a Hugging Face dataset."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import PositiveInt

from concern.config.slots import Role
from concern.errors import InputError, suggest
from concern.roles import Stream
from data.files.defaults import DefaultChoices
from data.loading.hugging_face import copy_stages, is_instance, refuse_several_splits

LABEL_COLUMNS = ("label", "labels")  # transformers' models and collators look for labels under these names.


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
) -> Any:
    """Return a Hugging Face dataset with tokens in place of its text. Rows without a token are dropped.

    Args:
        dataset: What `datasets.load_dataset` or `datasets.load_from_disk` gives, indexed or streaming.
        tokenizer: A tokenizer from transformers.
        text: The column to tokenize.
        text_pair: A column with a second text.
        text_target: A column whose tokens become the `labels`.
        max_length: A longer row is cut to this many tokens. By default it is the tokenizer's limit.
        keep: The other columns that stay. By default only `label` or `labels` does.
        label: The column of labels, if it has another name. It stays under the name `label`.
        label_names: The labels as that column has them, in the order of their numbers from 0.
    """
    rows: Any = dataset
    refuse_several_splits(rows)
    if not is_instance(rows, "Dataset", "IterableDataset"):
        raise InputError(f"`dataset` must be one of Hugging Face's, not a {type(rows).__name__}")
    # A stream may not know its columns until it is read, so a copy of it gives its first row.
    columns = rows.column_names or list(next(iter(copy_stages(rows)), {}))
    text_arguments = {"text": text, "text_pair": text_pair, "text_target": text_target}
    text_columns = {argument: column for argument, column in text_arguments.items() if column}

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

    batch_arguments = {
        "tokenizer": tokenizer,
        "text_columns": text_columns,
        "max_length": max_length,
        "source_columns": source_columns,
        "label_numbers": {name: number for number, name in enumerate(label_names or ())},
    }
    dropped_columns = [column for column in columns if source_columns.get(column) != column]
    options = {}
    if is_instance(rows, "Dataset"):
        # Only a table gets row numbers for its errors, since a stream's count from each worker's start.
        # A table would also cast the new label numbers back to the type that the labels had before.
        options = {"with_indices": True, "try_original_type": not label}
    return rows.map(
        tokenize_batch, batched=True, remove_columns=dropped_columns, fn_kwargs=batch_arguments, **options
    )


def require_column(column: str, columns: list[str], argument: str) -> None:
    """Raise an InputError if `column`, which the setting `argument` names, is not among `columns`."""
    if column not in columns:
        raise InputError(f"`{argument}`: the dataset has no column `{column}`; {suggest(column, columns)}")


def tokenize_batch(
    rows: Any,
    indices: Sequence[int] = (),
    *,
    tokenizer: Callable[..., Any],
    text_columns: dict[str, str],
    max_length: int | None,
    source_columns: dict[str, str],
    label_numbers: dict[str, int],
) -> dict[str, list[Any]]:
    """Return a batch of rows as columns of tokens and labels, without the rows that have no token.

    Args:
        rows: The batch, as a list of values for each column.
        indices: The index of each row in its dataset, for error messages. A stream gives none.
        tokenizer: A tokenizer from transformers.
        text_columns: The column for each of the tokenizer's arguments, such as `text` and `text_pair`.
        max_length: A longer row is cut to this many tokens. None means the tokenizer's limit.
        source_columns: For each other column of the result, the column of `rows` that it is copied from.
        label_numbers: The number for each label's name. It is empty if the labels are numbers already.
    """

    def convert_column(column: str, convert: Callable[[Any], Any]) -> list[Any]:
        """Return `convert` of each value in a column, and add the row and the column to its InputError."""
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
    result |= dict(tokenizer(**texts, truncation=True, max_length=max_length))
    filled_positions = [position for position, ids in enumerate(result["input_ids"]) if ids]
    return {name: [values[position] for position in filled_positions] for name, values in result.items()}


def require_text(value: Any) -> str:
    """Return a cell's value if it is text. Otherwise raise an InputError whose words follow "the column"."""
    if not isinstance(value, str):
        raise InputError(f"holds {value!r:.40}, which is no text")
    return value


def convert_label(value: Any, label_numbers: dict[str, int]) -> Any:
    """Return the number of a label, or the numbers of a list of labels. Without names, a number stays.

    For an empty or unknown label, raise an InputError whose words follow "the column".
    """
    if isinstance(value, list):
        return [convert_label(item, label_numbers) for item in value]
    is_empty_text = isinstance(value, str) and not value
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_empty_text or is_nan:
        raise InputError("is empty; give the row a label, or remove it")
    if not label_numbers:
        if isinstance(value, str):
            raise InputError(
                f"holds the text {value!r:.40}; list all labels as `label_names`, in one order for all splits"
            )
        return value
    # One empty cell, even in a later row, makes floats of a CSV's whole numbers.
    name = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if name not in label_numbers:
        raise InputError(
            f"holds {name!r:.40}, which is not among the `label_names`: {', '.join(label_numbers):.200}"
        )
    return label_numbers[name]
