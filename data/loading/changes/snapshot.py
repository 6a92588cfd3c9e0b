"""A snapshot of a dataset, with which later changes to the dataset can be detected."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from concern.attributes import PathAndValue, walk_objects
from concern.digests import digest
from data.loading.changes.parts import (
    PART_COST,
    QUICK_BUDGET,
    Change,
    Part,
    cost_to_digest,
    object_parts,
    state_part,
)
from data.loading.changes.transformers_parts import (
    is_rust_tokenizer,
    is_transformers_tokenizer,
    rust_tokenizer_parts,
    tokenizer_parts,
    without_exempt,
)
from data.loading.changes.variables import VariableSearch
from data.loading.contents import (
    MAX_OBJECTS,
    direct_children,
    is_hugging_face_stream,
    outermost_with_method,
    reachable_objects,
)

THOROUGH_BUDGET = 1 << 26  # This limits the total cost of all checks, in the unit of `QUICK_BUDGET`.


class DatasetSnapshot:
    """A record of a dataset, its collate function and the objects inside them, for detecting changes.

    The cheapest parts are recorded first, up to a budget that allows a check before each batch. Some
    internals of Hugging Face tokenizers and collators are ignored: see `transformers_parts.py`.

    Args:
        thorough: Also record the arrays and lists that are too large to compare before each batch.
    """

    def __init__(self, dataset: Any = None, collate: Any = None, thorough: bool = False) -> None:
        """Record the current state of a dataset and its collate function, to detect changes later.

        With `thorough`, also record the arrays and lists that are too large to compare before each batch.
        """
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
        """Return what has changed in the dataset since the snapshot, apart from large arrays and lists.

        This is quick enough to call before each batch.
        """
        return [change for part, earlier in self.small_parts for change in part.changes_since(earlier)]

    def changes_in_large_parts(self) -> list[Change]:
        """Return the changes to large arrays and lists. Only a `thorough` snapshot records those."""
        return [change for part, earlier in self.large_parts for change in part.changes_since(earlier)]


def dataset_parts(dataset: Any, collate: Any) -> Iterator[Part]:
    """Yield a Part for each value to check for changes in a dataset and its collate function.

    Those are the `state_dict`, the objects that attributes lead to, and the class and module variables that
    loading may read. A change to any of them would make a worker's copy of the dataset stale.
    """
    # A Hugging Face stream's state changes in each pass but does not affect the next, so it is not compared.
    if not is_hugging_face_stream(dataset):
        yield from map(state_part, outermost_with_method("state_dict", dataset))
    objects, search = search_from(dataset, collate)
    for path, value in objects:
        yield from parts_of(path, value)
    yield from search.parts()
    for path, value in search.objects:
        yield from (part._replace(is_global=True) for part in parts_of(path, value))


def search_from(*roots: Any) -> tuple[list[PathAndValue], VariableSearch]:
    """Return the objects that the roots' attributes lead to, and the search for the variables they read."""
    objects = list(reachable_objects(*roots, held_by=compared_objects))
    visited = {id(value) for _, value in objects}
    values = [value for _, value in objects if not is_hugging_face_stream(value)]
    return objects, VariableSearch(values, walk=partial(unvisited_objects, visited))


def variable_digests(dataset: Any, collate: Any) -> dict[str, int]:
    """Return a checksum of each small class or module variable of the user's that loading may read.

    A worker that is not forked has these only as importing gives them, and compares them with these.
    """
    _, search = search_from(dataset, collate)
    return {
        path: digest(value, thorough=True)
        for path, value in search.variables.items()
        if cost_to_digest(value) < QUICK_BUDGET
    }


def parts_of(path: str, value: Any) -> Iterable[Part]:
    """Return the change detectors (Parts) for one object in a dataset, but not for the objects inside it."""
    if is_hugging_face_stream(value):
        return ()
    if is_transformers_tokenizer(value):
        return tokenizer_parts(path, value)
    if is_rust_tokenizer(value):
        return rust_tokenizer_parts(path, value)
    return object_parts(path, value)


def unvisited_objects(visited: set[int], variables: list[PathAndValue]) -> Iterator[PathAndValue]:
    """Yield `(path, object)` for the values of class or module variables, and for the objects inside them.

    An object whose id is in `visited` is skipped, and the id of each other object is added to that set.
    """
    roots = {id(value): (path, value) for path, value in variables if id(value) not in visited}
    # The dataset's attributes may have used up MAX_OBJECTS, so the variables get as many again.
    return walk_objects(roots.values(), compared_objects, max_objects=2 * MAX_OBJECTS, visited=visited)


def compared_objects(path: str, holder: Any) -> Iterable[PathAndValue]:
    """Return `(path, value)` for each attribute or item of `holder` that should be checked for changes.

    A path is an expression for messages, such as `dataset.transforms[0]`.
    """
    return without_exempt(holder, direct_children(path, holder))
