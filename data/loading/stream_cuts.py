"""Keeping apart the rows that `take` and `skip` cut from one Hugging Face stream.

Like hugging_face.py, this looks at the private stages (source, map, shuffle…) of such a stream.
"""

import copy
import sys
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

from concern.errors import InputError
from data.loading.contents import is_hugging_face_stream, reachable_objects
from data.loading.hugging_face import STAGES_MODULE, is_hugging_face_instance, stages_of


def cut_stages(stream: Any) -> list[Any]:
    """Return the stages that `take` and `skip` added to a stream."""
    class_names = ("TakeExamplesIterable", "SkipExamplesIterable")
    return [
        stage
        for stage in stages_of(stream)
        if is_hugging_face_instance(stage, *class_names, module=STAGES_MODULE)
    ]


def shuffles_before_cuts(stream: Any) -> list[Any]:
    """Return the random stages, such as `shuffle`, whose order decides which rows a later cut gets."""
    stages = {id(stage): stage for cut in cut_stages(stream) for stage in stages_of(cut)}
    return [stage for stage in stages.values() if hasattr(stage, "shift_rngs")]


def order_before_cuts(stream: Any) -> list[Any]:
    """Return values that are equal for two streams if their rows are shuffled alike before they are cut."""
    return [
        (stage.generator.bit_generator.state, getattr(stage, "buffer_size", None))
        for stage in shuffles_before_cuts(stream)
    ]


def cuts_of(stream: Any) -> list[Any]:
    """Return values that say which of its source's rows a stream keeps, as far as `take` and `skip` do."""
    return [*((type(stage).__name__, stage.n) for stage in cut_stages(stream)), *order_before_cuts(stream)]


def source_values(stream: Any) -> list[Any]:
    """Return the files, addresses, tables and settings from which a stream's sources read their rows."""
    values = flatten([vars(stage).get("kwargs", {}) for stage in stages_of(stream)])
    # A shuffle reorders the files, which is no change of the data.
    texts = sorted(str(value) for value in values if isinstance(value, str))
    return [*texts, *(value for value in values if not isinstance(value, str))]


def flatten(value: Any) -> list[Any]:
    """Return the values inside nested lists and dicts, and inside the library's lazy lists of files."""
    if is_hugging_face_instance(value, "TrackedIterableFromGenerator", module="datasets.utils.track"):
        value = value.args
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in flatten(item)]


def keep_cuts_apart(training: Mapping[str, Any], scored: Mapping[str, Any]) -> None:
    """Make sure that a training stream and a scored one which are cut from the same source share no row.

    Raise an InputError if that cannot be arranged. Both arguments are DataLoaders by name.
    """
    for (name, loader, stream), (other_name, other_loader, other) in product(
        cut_streams(training), cut_streams(scored)
    ):
        source = source_identity(stream)
        if stream is other or source != source_identity(other):
            continue
        # A generator without arguments has an empty identity, so its streams are not known to be related.
        if source and order_before_cuts(stream) != order_before_cuts(other):
            raise InputError(
                f"{name} and {other_name} are shuffled differently before their `skip` and `take`, so they "
                "share rows; cut both from one shuffled stream, or shuffle after the cut"
            )
        if source and any(each.split_stream in (True, "by_worker") for each in (loader, other_loader)):
            raise InputError(
                f"with `split_stream`, the `skip` and `take` of {name} and {other_name} cut each part "
                "separately, so they share rows; remove `split_stream`"
            )
        fix_order_before_cuts(stream)


def cut_streams(loaders: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Return the loader's name, the loader and the stream, for each stream with `take` or `skip`."""
    if "datasets" not in sys.modules:
        return []
    return [
        (name, loader, stream)
        for name, loader in loaders.items()
        for _, stream in reachable_objects(loader.dataset)
        if is_hugging_face_stream(stream) and cut_stages(stream)
    ]


def source_identity(stream: Any) -> set[Any]:
    """Return values that are equal for two streams that read the same files or tables."""
    identity: set[Any] = set()
    for value in source_values(stream):
        if is_hugging_face_instance(value, "Dataset"):
            identity.add((len(value), repr(value[:1])))
        elif isinstance(value, str | int):
            identity.add(value)
    return identity


def fix_order_before_cuts(stream: Any) -> None:
    """Make the shuffles before a stream's `take` or `skip` give the order of epoch 0 in every epoch.

    The library reseeds them for each epoch, so `skip` would leave out other rows than `take` gave.
    """
    for stage in shuffles_before_cuts(stream):
        stage.shift_rngs = partial(copy_without_reseeding, stage)


def copy_without_reseeding(stage: Any, value: int) -> Any:
    """Return a copy of a stage. It replaces the stage's `shift_rngs`, whose `value` is the epoch."""
    return copy.copy(stage)
