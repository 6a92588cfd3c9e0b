"""Giving a worker that is not forked the values that the user's variables have in the main process.

Such a worker imports the user's files afresh, and so misses whatever a script or a hook has assigned since.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import setitem
from typing import Any

from concern.code_origin import is_user_class
from concern.digests import digest
from data.loading.changes.parts import QUICK_BUDGET, cost_to_digest
from data.loading.changes.snapshot import search_from
from data.loading.changes.variables import is_data, is_user_namespace

SentVariables = dict[str, tuple[int, bytes]]  # This has each variable's checksum and pickled value, by path.


def pack_variables(dataset: Any, collate: Any) -> SentVariables:
    """Return the small class and module variables of the user's that loading may read."""
    sent: SentVariables = {}
    for path, value, _ in variables_of(dataset, collate):
        if cost_to_digest(value) < QUICK_BUDGET:
            with suppress(Exception):  # Each process needs its own lock, connection or open file.
                sent[path] = digest(value, thorough=True), pickle.dumps(value)
    return sent


def assign_variables(sent: SentVariables, dataset: Any, collate: Any) -> None:
    """In a worker, assign each of the `sent` variables to which importing has given another value."""
    for path, value, assign in list(variables_of(dataset, collate)) if sent else ():
        if path in sent and sent[path][0] != digest(value, thorough=True):
            assign(pickle.loads(sent[path][1]))


def variables_of(dataset: Any, collate: Any) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """Yield the full path and the value of each variable that loading may read, and a function to set it."""
    _, search = search_from(dataset, collate)
    for cls in filter(is_user_class, search.classes):
        for name, value in vars(cls).items():
            if f"{cls.__name__}.{name}" in search.variables:
                path = path_in(cls.__module__, f"{cls.__qualname__}.{name}")
                yield path, value, partial(setattr, cls, name)
    for namespace, names in search.globals.values():
        for name in names:
            if is_user_namespace(namespace) and is_data(namespace[name]):
                yield path_in(namespace["__name__"], name), namespace[name], partial(setitem, namespace, name)


def path_in(module: str, name: str) -> str:
    """Return a variable's path, which is the same in a worker, where the script has another module name."""
    return f"{module.replace('__mp_main__', '__main__')}.{name}"
