"""Preventing overlap between training and validation data that are taken from one Hugging Face stream.

A "cut" is a call of the stream's `take` or `skip`. Like hugging_face.py, this module looks at the private
stages (source, map, shuffle…) of such a stream.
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
    """Return the stages (internal iterables) that `take` and `skip` added to a Hugging Face stream."""
    class_names = ("TakeExamplesIterable", "SkipExamplesIterable")
    return [
        stage
        for stage in stages_of(stream)
        if is_hugging_face_instance(stage, *class_names, module=STAGES_MODULE)
    ]


def shuffles_before_cuts(stream: Any) -> list[Any]:
    """Return a Hugging Face stream's random stages, such as `shuffle`, that precede a `take` or `skip`.

    Those stages decide which rows the `take` or `skip` selects.
    """
    stages = {id(stage): stage for cut in cut_stages(stream) for stage in stages_of(cut)}
    return [stage for stage in stages.values() if hasattr(stage, "shift_rngs")]


def order_before_cuts(stream: Any) -> list[Any]:
    """Return the random state and buffer size of each shuffle before a stream's `take` or `skip`.

    Two Hugging Face streams with equal results are shuffled alike up to that point.
    """
    return [
        (stage.generator.bit_generator.state, getattr(stage, "buffer_size", None))
        for stage in shuffles_before_cuts(stream)
    ]


def cuts_of(stream: Any) -> list[Any]:
    """Describe which rows a Hugging Face stream's `take` and `skip` select, for the stream's fingerprint.

    The result has the kind and the count of each such call, and the state of the shuffles before them.
    """
    return [*((type(stage).__name__, stage.n) for stage in cut_stages(stream)), *order_before_cuts(stream)]


def source_values(stream: Any) -> list[Any]:
    """Return the files, URLs, tables and settings from which a Hugging Face stream reads its rows."""
    values = flatten([vars(stage).get("kwargs", {}) for stage in stages_of(stream)])
    # A shuffle reorders the files, which does not change the data, so the strings are sorted.
    texts = sorted(str(value) for value in values if isinstance(value, str))
    return [*texts, *(value for value in values if not isinstance(value, str))]


def flatten(value: Any) -> list[Any]:
    """Return the values inside nested lists and dicts, and inside Hugging Face's lazy lists of files."""
    if is_hugging_face_instance(value, "TrackedIterableFromGenerator", module="datasets.utils.track"):
        value = value.args
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in flatten(item)]


def keep_cuts_apart(training: Mapping[str, Any], scored: Mapping[str, Any]) -> None:
    """Ensure that training shares no rows with validation or test data from the same Hugging Face stream.

    This concerns streams that are divided with `take` and `skip`. A shuffle before those calls is made to
    repeat its order in every epoch. Raise an InputError if the streams would still overlap. Both arguments
    are DataLoaders by name.
    """
    for (name, loader, stream), (other_name, other_loader, other_stream) in product(
        cut_streams(training), cut_streams(scored)
    ):
        source = source_identity(stream)
        if stream is other_stream or source != source_identity(other_stream):
            continue
        # A generator without arguments has an empty identity, so its streams are not known to be related.
        if source and order_before_cuts(stream) != order_before_cuts(other_stream):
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
    """Return `(loader's name, loader, stream)` for each Hugging Face stream that uses `take` or `skip`."""
    if "datasets" not in sys.modules:
        return []
    return [
        (name, loader, stream)
        for name, loader in loaders.items()
        for _, stream in reachable_objects(loader.dataset)
        if is_hugging_face_stream(stream) and cut_stages(stream)
    ]


def source_identity(stream: Any) -> set[Any]:
    """Return a set that is equal for two Hugging Face streams if they read the same files or tables."""
    identity: set[Any] = set()
    for value in source_values(stream):
        if is_hugging_face_instance(value, "Dataset"):
            identity.add((len(value), repr(value[:1])))
        elif isinstance(value, str | int):
            identity.add(value)
    return identity


def fix_order_before_cuts(stream: Any) -> None:
    """Make the shuffles before a stream's `take` or `skip` give the order of epoch 0 in every epoch.

    Hugging Face reseeds them for each epoch. The rows that training skips would then differ from the rows
    that validation takes.
    """
    for stage in shuffles_before_cuts(stream):
        stage.shift_rngs = partial(copy_without_reseeding, stage)


def copy_without_reseeding(stage: Any, value: int) -> Any:
    """Return a copy of a Hugging Face stream's shuffle stage, with the same seed.

    This replaces the stage's method `shift_rngs`, which would reseed it. `value`, the epoch, is ignored.
    """
    return copy.copy(stage)
