"""What Hugging Face's datasets need beyond torch's protocols. That library is never imported here.

A Hugging Face stream is a chain of private objects, its stages, each of which reads from the one before. The
library has no public way to learn what they do, so this is the only file that looks at them.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from concern.errors import InputError
from data.loading.contents import contents, is_hugging_face_stream, with_wrapped
from data.loading.fetcher import default_collate

STAGES_MODULE = "datasets.iterable_dataset"


def is_instance(value: Any, *class_names: str, module: str = "datasets") -> bool:
    """Return whether a value is of one of these classes of the library. None is, until that is imported."""
    classes = [getattr(sys.modules.get(module), name, None) for name in class_names]
    return any(isinstance(cls, type) and isinstance(value, cls) for cls in classes)


def is_stream_class(cls: type) -> bool:
    """Return whether this is Hugging Face's IterableDataset, or a subclass."""
    base = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return isinstance(base, type) and issubclass(cls, base)


def is_from_transformers(component: Any) -> bool:
    """Return whether a class, a function or an object's class is defined in the transformers library."""
    return str(getattr(component, "__module__", "")).startswith("transformers.")


def has_rows(dataset: Any) -> bool:
    """Return whether this is a Hugging Face dataset, or wraps one."""
    return any(is_instance(inner, "Dataset", "IterableDataset") for inner in with_wrapped(dataset))


def refuse_several_splits(dataset: Any) -> None:
    """Raise an InputError if this is, or wraps, a dict of splits such as `train` and `test`."""
    for inner in with_wrapped(dataset):
        if is_instance(inner, "DatasetDict", "IterableDatasetDict"):
            first = next(iter(inner), "train")
            raise InputError(
                f"the dataset is a {type(inner).__name__} of the splits {', '.join(inner)}; choose one: "
                f"give load_dataset `split: {first}`, or end load_from_disk's path with `/{first}`"
            )


def collate_rows(rows: list[Any], /) -> Any:
    """Make a tensor of each column. torch's collation would transpose lists, and make floats doubles."""
    if not isinstance(rows[0], dict):
        return default_collate(rows)
    return {name: collate_column(name, [row[name] for row in rows]) for name in rows[0]}


def collate_column(name: str, values: list[Any]) -> Any:
    """Return one tensor for a column of numbers or of lists of them. Others are collated as torch does."""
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
    """Return whether a value is a Hugging Face stream, or one of the stages that it reads from."""
    return hasattr(type(value), "__iter__") and type(value).__module__ == STAGES_MODULE


def stages_of(stage: Any) -> Iterator[Any]:
    """Yield a stream or a stage, and then all the stages that it reads from."""
    yield stage
    for value in vars(stage).values():
        for inner in value if type(value) is list else [value]:
            if not is_stage(inner):
                break
            yield from stages_of(inner)


def copy_stages(stage: Any) -> Any:
    """Return a copy of a stream for one pass over it, without copying its data or the user's functions.

    The stages keep their positions in themselves, so two passes over one stream would disturb each other.
    """
    if type(stage) is list and stage and is_stage(stage[0]):
        return [copy_stages(inner) for inner in stage]
    if not is_stage(stage):
        return stage
    copy = object.__new__(type(stage))  # copy.copy would share the stream's __dict__.
    vars(copy).update({name: copy_stages(value) for name, value in vars(stage).items()})
    return copy


def may_take_or_skip(stream: Any) -> bool:
    """Return whether a stream uses `take` or `skip`, which choose other rows once the stream is split.

    If the library no longer has the stages of those two methods, any stream may.
    """
    class_names = ("TakeExamplesIterable", "SkipExamplesIterable")
    if not all(hasattr(sys.modules.get(STAGES_MODULE), name) for name in class_names):
        return True
    return any(is_instance(stage, *class_names, module=STAGES_MODULE) for stage in stages_of(stream))


def is_split_by_node(stream: Any) -> bool:
    """Return whether a stream came from `datasets.distributed.split_dataset_by_node`."""
    return any(
        is_instance(value, "DistributedConfig", module=STAGES_MODULE) for value in vars(stream).values()
    )


def unshare_epochs(dataset: Any) -> None:
    """Give each Hugging Face stream in a worker's dataset an epoch of its own.

    The library keeps the epoch in shared memory, where a validation in the main process would set it to 0.
    """
    for _, part in contents(dataset):
        if is_hugging_face_stream(part):
            tensors = {name: value for name, value in vars(part).items() if torch.is_tensor(value)}
            for name, tensor in tensors.items():
                setattr(part, name, tensor.clone())
