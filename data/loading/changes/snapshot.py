"""A snapshot of a dataset, which later tells what has changed in it."""

from collections.abc import Iterable, Iterator
from typing import Any

from concern.attributes import PathAndValue
from data.loading.changes.parts import PART_COST, QUICK_BUDGET, Change, Part, object_parts, state_part
from data.loading.changes.transformers_parts import (
    is_rust_tokenizer,
    is_transformers_tokenizer,
    rust_tokenizer_parts,
    tokenizer_parts,
    without_exempt,
)
from data.loading.changes.variables import variable_parts
from data.loading.contents import contents, held_by_dataset_part, is_hugging_face_stream, outermost_with

THOROUGH_BUDGET = 1 << 26  # This is the most that is compared at all, in the unit of `QUICK_BUDGET`.


class DatasetSnapshot:
    """How a dataset, its collate function and all that they hold looked when the snapshot was taken.

    What is exempt from the comparison is exempt by its type: see `transformers_parts.py`.

    Args:
        thorough: Also remember the arrays and lists that are too large to compare before each batch.
    """

    def __init__(self, dataset: Any = None, collate: Any = None, thorough: bool = False) -> None:
        # Each part is kept with the value that it has at this moment.
        self.small_parts: list[tuple[Part, Any]] = []
        self.large_parts: list[tuple[Part, Any]] = []
        total_cost = 0
        for part in sorted(dataset_parts(dataset, collate), key=lambda part: part.cost):
            total_cost += part.cost + PART_COST
            if total_cost <= QUICK_BUDGET or not part.cost:
                self.small_parts.append((part, part.read()))
            elif thorough and total_cost <= THOROUGH_BUDGET:
                self.large_parts.append((part, part.read()))

    def changes(self) -> list[Change]:
        """Return what has changed in the small parts. This is quick enough to call before each batch."""
        return [change for part, earlier in self.small_parts for change in part.changes_since(earlier)]

    def changes_in_large_parts(self) -> list[Change]:
        """Return what has changed in the large parts, which only a thorough snapshot has."""
        return [change for part, earlier in self.large_parts for change in part.changes_since(earlier)]


def dataset_parts(dataset: Any, collate: Any) -> Iterator[Part]:
    """Yield every part of a dataset and of its collate function that a snapshot can compare."""
    # What a Hugging Face stream records of one pass has no effect on any other, so it is never compared.
    if not is_hugging_face_stream(dataset):
        yield from map(state_part, outermost_with("state_dict", dataset))
    objects = []
    for path, value in contents(dataset, collate, held_by=compared_objects):
        if is_hugging_face_stream(value):
            continue
        objects.append(value)
        if is_transformers_tokenizer(value):
            yield from tokenizer_parts(path, value)
        elif is_rust_tokenizer(value):
            yield from rust_tokenizer_parts(path, value)
        else:
            yield from object_parts(path, value)
    yield from variable_parts(objects)


def compared_objects(path: str, holder: Any) -> Iterable[PathAndValue]:
    """Return the path and value of each object directly inside `holder` that a snapshot looks into."""
    return without_exempt(holder, held_by_dataset_part(path, holder))
