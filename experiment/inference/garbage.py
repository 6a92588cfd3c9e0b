"""Saving time by keeping Python's garbage collector from scanning long-lived objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from concern.memory import collector_paused


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector in the block, and then exempt all existing objects from later collections.

    A large import or a trace creates a great many objects, which every full collection would scan again,
    including the one at exit. Only commands use this, since a cycle among those objects is never freed.
    """
    with collector_paused():
        yield
        gc.freeze()
