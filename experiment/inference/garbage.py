"""Keeping Python's garbage collector away from the objects that last as long as a command."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from concern.memory import collector_paused


@contextmanager
def without_collection() -> Iterator[None]:
    """Turn the garbage collector off for the block, and then exempt all that exists from later collections.

    A large import or a trace makes a great many objects, and every full collection would walk them again, as
    would the one at the exit. Only commands use this, since a cycle among those objects is never freed.
    """
    with collector_paused():
        yield
        gc.freeze()
