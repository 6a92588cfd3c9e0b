"""What Hugging Face's datasets need beyond torch's protocols. That library is never imported here."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from concern.errors import InputError
from data.loading.contents import contents, is_hugging_face_stream, with_wrapped
from data.loading.fetcher import default_collate
from data.loading.streams.reader import is_stage


def is_instance(value: Any, *names: str) -> bool:
    library = sys.modules.get("datasets")
    kinds = [getattr(library, name, None) for name in names]
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def is_from_transformers(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("transformers.")


def has_rows(dataset: Any) -> bool:
    return any(is_instance(one, "Dataset", "IterableDataset") for one in with_wrapped(dataset))


def refuse_several_splits(dataset: Any) -> None:
    for one in with_wrapped(dataset):
        if is_instance(one, "DatasetDict", "IterableDatasetDict"):
            first = next(iter(one), "train")
            raise InputError(
                f"the dataset is a {type(one).__name__} of the splits {', '.join(one)}; choose one: "
                f"give load_dataset `split: {first}`, or end load_from_disk's path with `/{first}`"
            )


def collate_rows(rows: list[Any], /) -> Any:
    """Make a tensor of each column. Torch's collation would transpose lists, and make floats doubles."""
    if not isinstance(rows[0], dict):
        return default_collate(rows)
    return {name: collate_column(name, [row[name] for row in rows]) for name in rows[0]}


def collate_column(name: str, values: list[Any]) -> Any:
    innermost = values[0]
    while isinstance(innermost, list) and innermost:
        innermost = innermost[0]
    try:
        return torch.tensor(values) if isinstance(innermost, int | float) else default_collate(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"the column `{name}` makes no tensor ({error}); give the loader a `collect_fn`, "
            "such as transformers.DataCollatorWithPadding for rows of different lengths"
        ) from None


def stages_of(stage: Any) -> Iterator[Any]:
    yield stage
    for value in vars(stage).values():
        for inner in value if type(value) is list else [value]:
            if not is_stage(inner):
                break
            yield from stages_of(inner)


def counts_rows(stream: Any) -> bool:
    """Whether it uses `take` or `skip`, which choose other rows once the stream is split."""
    return any(type(stage).__name__.startswith(("Take", "Skip")) for stage in stages_of(stream))


def is_split_by_node(stream: Any) -> bool:
    return any(type(value).__name__ == "DistributedConfig" for value in vars(stream).values())


def unshare_epochs(dataset: Any) -> None:
    """For a worker. A stream's epoch is a tensor in shared memory, which a validation would set to 0."""
    for stream in (one for _, one in contents(dataset) if is_hugging_face_stream(one)):
        vars(stream).update({name: one.clone() for name, one in vars(stream).items() if torch.is_tensor(one)})
