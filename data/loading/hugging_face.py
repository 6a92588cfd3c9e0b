"""Special handling of datasets from Hugging Face's `datasets` library, which is never imported here.

A Hugging Face stream (IterableDataset) is a chain of private objects, here called stages: one for the source,
and one for each `map`, `shuffle` and so on. The library has no public way to inspect them, so this is the
only file that does.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from concern.errors import InputError
from data.loading.collating import default_collate
from data.loading.contents import all_datasets_in, is_hugging_face_stream, reachable_objects

STAGES_MODULE = "datasets.iterable_dataset"


def is_hugging_face_instance(value: Any, *class_names: str, module: str = "datasets") -> bool:
    """Return whether `value` is an instance of one of the named classes in Hugging Face's `module`.

    The module is not imported here. If nothing else has imported it, no instance can exist.
    """
    classes = [getattr(sys.modules.get(module), name, None) for name in class_names]
    return any(isinstance(cls, type) and isinstance(value, cls) for cls in classes)


def is_hugging_face_stream_class(cls: type) -> bool:
    """Return whether this is Hugging Face's IterableDataset, or a subclass."""
    base = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return isinstance(base, type) and issubclass(cls, base)


def is_from_transformers(component: Any) -> bool:
    """Return whether a class, a function or an object's class is defined in the transformers library."""
    return str(getattr(component, "__module__", "")).startswith("transformers.")


def has_hugging_face_dataset(dataset: Any) -> bool:
    """Return whether this is a Hugging Face Dataset or IterableDataset, or wraps one."""
    return any(
        is_hugging_face_instance(inner, "Dataset", "IterableDataset") for inner in all_datasets_in(dataset)
    )


def refuse_several_splits(dataset: Any) -> None:
    """Raise an InputError if this is, or wraps, a Hugging Face DatasetDict rather than a single split."""
    for inner in all_datasets_in(dataset):
        if is_hugging_face_instance(inner, "DatasetDict", "IterableDatasetDict"):
            first = next(iter(inner), "train")
            raise InputError(
                f"the dataset is a {type(inner).__name__} of the splits {', '.join(inner)}; choose one: "
                f"give load_dataset `split: {first}`, or end load_from_disk's path with `/{first}`"
            )


def collate_rows(rows: list[Any], /) -> Any:
    """Make a tensor of each column. torch's default would transpose lists and turn floats into float64."""
    if not isinstance(rows[0], dict):
        return default_collate(rows)
    return {name: collate_column(name, [row[name] for row in rows]) for name in rows[0]}


def collate_column(name: str, values: list[Any]) -> Any:
    """Collate one column of a batch of Hugging Face rows. `name` is the column's name, for errors.

    Numbers and nested lists of numbers become one tensor. Other values go to torch's default collation.
    """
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


def is_stage(value: Any) -> bool:
    """Return whether a value is a Hugging Face IterableDataset, or a stage (map, shuffle…) inside one."""
    return hasattr(type(value), "__iter__") and type(value).__module__ == STAGES_MODULE


def stages_of(stage: Any) -> Iterator[Any]:
    """Yield a Hugging Face IterableDataset or one of its stages (map, shuffle…), and all stages upstream."""
    yield stage
    for value in vars(stage).values():
        for inner in value if type(value) is list else [value]:
            if not is_stage(inner):
                break
            yield from stages_of(inner)


def copy_stages(stage: Any) -> Any:
    """Copy a Hugging Face IterableDataset and its stages (map, shuffle…), so that it can be read separately.

    Each stage stores its read position, so two passes over one dataset would disturb each other. The data and
    the user's functions are not copied: any value other than a stage or a list of stages is returned as it
    is.
    """
    if type(stage) is list and stage and is_stage(stage[0]):
        return [copy_stages(inner) for inner in stage]
    if not is_stage(stage):
        return stage
    copy = object.__new__(type(stage))  # copy.copy would share the stream's __dict__.
    vars(copy).update({name: copy_stages(value) for name, value in vars(stage).items()})
    return copy


def may_take_or_skip(stream: Any) -> bool:
    """Return whether a Hugging Face IterableDataset may have been made with `.take()` or `.skip()`.

    Those select different rows once the dataset is split among workers. If the installed library lacks the
    private classes that identify them, the answer is True, to be safe.
    """
    class_names = ("TakeExamplesIterable", "SkipExamplesIterable")
    if not all(hasattr(sys.modules.get(STAGES_MODULE), name) for name in class_names):
        return True
    return any(
        is_hugging_face_instance(stage, *class_names, module=STAGES_MODULE) for stage in stages_of(stream)
    )


def is_split_by_node(stream: Any) -> bool:
    """Return whether a stream came from `datasets.distributed.split_dataset_by_node`."""
    return any(
        is_hugging_face_instance(value, "DistributedConfig", module=STAGES_MODULE)
        for value in vars(stream).values()
    )


def unshare_epochs(dataset: Any) -> None:
    """Give a worker a private copy of the epoch counter of each Hugging Face IterableDataset in `dataset`.

    The library keeps the epoch in a shared-memory tensor. A validation in the main process would otherwise
    reset the training worker's epoch to 0.
    """
    for _, inner in reachable_objects(dataset):
        if is_hugging_face_stream(inner):
            tensors = {name: value for name, value in vars(inner).items() if torch.is_tensor(value)}
            for name, tensor in tensors.items():
                setattr(inner, name, tensor.clone())
