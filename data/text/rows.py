"""Tokenizing the text columns of a Hugging Face dataset."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import PositiveInt

from concern.config.slots import Role
from concern.errors import InputError, suggest
from concern.roles import Stream
from data.hugging_face import is_instance, refuse_several_splits
from data.stream_reader import own_stages

LABELS = ("label", "labels")


def tokenize_rows(
    dataset: Annotated[Stream, Role("dataset")],
    tokenizer: Callable[..., Any],
    text: str = "text",
    text_pair: str | None = None,
    text_target: str | None = None,
    max_length: PositiveInt | None = None,
    keep: Sequence[str] | None = None,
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
    """
    rows: Any = dataset
    refuse_several_splits(rows)
    if not is_instance(rows, "Dataset", "IterableDataset"):
        raise InputError(f"`dataset` must be one of Hugging Face's, not a {type(rows).__name__}")
    columns = rows.column_names or list(next(iter(own_stages(rows)), {}))  # a stream may not know them before
    given = {"text": text, "text_pair": text_pair, "text_target": text_target}
    texts = {argument: column for argument, column in given.items() if column}
    if keep is None:
        keep = [] if text_target else [column for column in columns if column in LABELS]
    for key, column in [*texts.items(), *(("keep", column) for column in keep)]:
        if column not in columns:
            raise InputError(f"`{key}`: the dataset has no column `{column}`; {suggest(column, columns)}")
    arguments = {"tokenizer": tokenizer, "texts": texts, "max_length": max_length, "keep": list(keep)}
    dropped = [column for column in columns if column not in keep]
    return rows.map(tokenize, batched=True, remove_columns=dropped, fn_kwargs=arguments)


def tokenize(
    rows: Any, tokenizer: Callable[..., Any], texts: dict[str, str], max_length: int | None, keep: list[str]
) -> dict[str, list[Any]]:
    for column in texts.values():
        for value in rows[column]:
            if not isinstance(value, str):
                raise InputError(f"the column `{column}` holds {value!r:.40}, which is no text")
    inputs = {argument: list(rows[column]) for argument, column in texts.items()}
    tokens = tokenizer(**inputs, truncation=True, max_length=max_length)
    filled = [place for place, ids in enumerate(tokens["input_ids"]) if ids]
    columns = {column: rows[column] for column in keep} | dict(tokens)
    return {name: [values[place] for place in filled] for name, values in columns.items()}
