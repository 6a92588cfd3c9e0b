"""Controlling when Python collects garbage, and when glibc returns freed memory to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# These numbers come from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def set_malloc_limits(mmap_from: int, trim_from: int) -> None:
    """Set when glibc's malloc returns freed memory to the system. With another C library, do nothing.

    Args:
        mmap_from: An allocation of at least this many bytes is returned as soon as it is freed. glibc accepts
            values up to 32 MiB.
        trim_from: Free memory at the end of the heap is returned once it reaches this many bytes.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, mmap_from)
        mallopt(M_TRIM_THRESHOLD, trim_from)


def return_large_blocks_at_once() -> None:
    """Have glibc return each freed allocation of 4 MiB or more, which costs some time and lowers the peak."""
    set_malloc_limits(mmap_from=4 << 20, trim_from=64 << 20)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn Python's garbage collector off for the block.

    A large import creates many objects but no garbage, so collections during the import only waste time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector in the block, and then exempt all existing objects from later collections.

    A large import or a trace creates a great many objects, which every full collection would scan again,
    including the one at exit. Only commands use this, since a cycle among those objects is never freed.
    """
    with collector_paused():
        yield
        gc.freeze()
