"""When glibc hands freed memory back to the system."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def set_malloc_limits(mmap_from: int, trim_from: int) -> None:
    """
    Args:
        mmap_from: The bytes of an allocation that goes back as soon as it is freed; at most 32 MiB.
        trim_from: The free bytes at the heap's end that go back.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, mmap_from)
        mallopt(M_TRIM_THRESHOLD, trim_from)
