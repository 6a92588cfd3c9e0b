"""Tokenizing the text columns of a Hugging Face dataset."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import PositiveInt

from concern.config.slots import Role
from concern.errors import InputError, suggest
from concern.roles import Stream
from data.loading.hugging_face import is_instance, refuse_several_splits
from data.loading.streams.reader import own_stages

LABELS = ("label", "labels")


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
    """A Hugging Face dataset, indexed or streaming, with tokens in place of text. Rows with none are dropped.

    Args:
        dataset: What `datasets.load_dataset` or `datasets.load_from_disk` gives.
        tokenizer: One of transformers'.
        text: The column to tokenize.
        text_pair: A column with a second text.
        text_target: A column whose tokens are the `labels`.
        max_length: Longer rows are cut; by default at the tokenizer's limit.
        keep: The other columns that stay; by default `label` or `labels`.
        label: The column of labels, if it has another name. It stays, as `label`.
        label_names: The labels as that column has them, in the order of their numbers from 0.
    """
    rows: Any = dataset
    refuse_several_splits(rows)
    if not is_instance(rows, "Dataset", "IterableDataset"):
        raise InputError(f"`dataset` must be one of Hugging Face's, not a {type(rows).__name__}")
    columns = rows.column_names or list(next(iter(own_stages(rows)), {}))  # a stream may not know them before
    given = {"text": text, "text_pair": text_pair, "text_target": text_target}
    texts = {argument: column for argument, column in given.items() if column}
    if label_names and not label:
        label = next((column for column in LABELS if column in columns), "label")
    if keep is None:
        keep = [] if text_target or label else [column for column in columns if column in LABELS]
    sources = {column: column for column in keep if column != label}  # of the columns that stay
    if label and (text_target or sources.keys() & LABELS):
        raise InputError(f"`{label}` holds the labels, so `text_target` and `keep` cannot give others")
    if label_names and len(set(label_names)) < len(label_names):
        raise InputError("`label_names` has a name twice")
    if label:
        sources["label"] = label
    kept = [("label" if column == label else "keep", column) for column in sources.values()]
    for key, column in [*texts.items(), *kept]:
        if column not in columns:
            raise InputError(f"`{key}`: the dataset has no column `{column}`; {suggest(column, columns)}")
    numbers = {name: number for number, name in enumerate(label_names or ())}
    arguments: dict[str, Any] = {"tokenizer": tokenizer, "texts": texts, "max_length": max_length}
    arguments |= {"sources": sources, "numbers": numbers}
    dropped = [column for column in columns if sources.get(column) != column]
    # A stream's indices count from each worker's start. A table would give new labels the old ones' type.
    options = {"with_indices": True, "try_original_type": not label} if is_instance(rows, "Dataset") else {}
    return rows.map(tokenize, batched=True, remove_columns=dropped, fn_kwargs=arguments, **options)


def tokenize(
    rows: Any,
    indices: Sequence[int] = (),
    *,
    tokenizer: Callable[..., Any],
    texts: dict[str, str],
    max_length: int | None,
    sources: dict[str, str],
    numbers: dict[str, int],
) -> dict[str, list[Any]]:
    def read(column: str, convert: Callable[[Any], Any]) -> list[Any]:
        values: list[Any] = []
        try:
            for value in rows[column]:
                values.append(convert(value))
        except InputError as error:
            place = len(values)
            row = f"row {indices[place] + 1}" if indices else "a row"
            text = rows[texts["text"]][place]
            raise InputError(f"in {row} ({text!r:.40}), the column `{column}` {error}") from None
        return values

    inputs = {argument: read(column, as_text) for argument, column in texts.items()}
    columns = {
        name: read(column, lambda value: as_label(value, numbers)) if name in LABELS else rows[column]
        for name, column in sources.items()
    }
    tokens = tokenizer(**inputs, truncation=True, max_length=max_length)
    filled = [place for place, ids in enumerate(tokens["input_ids"]) if ids]
    return {name: [values[place] for place in filled] for name, values in (columns | dict(tokens)).items()}


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"holds {value!r:.40}, which is no text")
    return value


def as_label(value: Any, numbers: dict[str, int]) -> Any:
    if isinstance(value, list):
        return [as_label(one, numbers) for one in value]
    if (
        value is None
        or (isinstance(value, str) and not value)
        or (isinstance(value, float) and math.isnan(value))
    ):
        raise InputError("is empty; give the row a label, or remove it")
    if not numbers:
        if isinstance(value, str):
            raise InputError(
                f"holds the text {value!r:.40}; list all labels as `label_names`, in one order for all splits"
            )
        return value
    # One empty cell, even in a later row, makes floats of a CSV's whole numbers.
    name = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if name not in numbers:
        raise InputError(
            f"holds {name!r:.40}, which is not among the `label_names`: {', '.join(numbers):.200}"
        )
    return numbers[name]
