"""The lock that keeps a second writer out of a run folder. The system frees it when its process dies.

The lock belongs to one open file. A lock of `lockf` would belong to the process, which loses it by closing
any other descriptor of that file, as happens when a hook copies the run folder.
"""

import errno
import os
import struct
import sys
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

LOCK_FILE = ".lock"
# These errors say that another process has the lock. Any other means that the file system has no locks.
TAKEN = (errno.EACCES, errno.EAGAIN, errno.EDEADLK)
# This is Linux's `struct flock`: type, whence, start, length and pid. Unlike a lock of `fcntl.flock`, a lock
# made with it can be tested without being taken, so `compare` never keeps out a run that is just starting.
FLOCK = struct.Struct("hhqqi0q")

locked_files: WeakSet[BinaryIO] = WeakSet()


def lock(file: BinaryIO) -> None:
    """Lock an open file until it is closed. Raise OSError at once if that cannot be done."""
    if sys.platform == "win32":
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    elif sys.platform == "linux":
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    locked_files.add(file)


def is_free(folder: Path) -> bool:
    """Return whether it is certain that no process holds the lock of this run folder.

    On Linux the lock is only queried. On other systems, it is acquired and released at once.
    """
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            if sys.platform == "linux":
                query = FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
                lock_type, *_ = FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, query))
                return lock_type == fcntl.F_UNLCK
            lock(file)
            return True
    except OSError:
        return False


def close_inherited_locks() -> None:
    """In a process that was just forked, close the locked files that it shares with its parent.

    Otherwise a worker that outlived its parent would keep the run folder locked.
    """
    for file in list(locked_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=close_inherited_locks)
