"""The lock that keeps a second writer out of a run folder. The system frees it when its process dies.

It belongs to one open file. A lock of `lockf` belongs to the process, which loses it by closing any other
descriptor of that file, as a hook does that copies the run folder.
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
TAKEN = (errno.EACCES, errno.EAGAIN, errno.EDEADLK)  # any other error means that there are no locks
FLOCK = struct.Struct("hhqqi0q")  # Linux's `struct flock`: type, whence, start, length and pid

held: WeakSet[BinaryIO] = WeakSet()


def lock(file: BinaryIO) -> None:
    """Hold until the file is closed, or raise an OSError."""
    if sys.platform == "win32":
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    elif sys.platform == "linux":  # unlike flock's, these also meet the `lockf` of labrig 0.1
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    held.add(file)


def is_free(folder: Path) -> bool:
    """Whether it is certain that no process holds the folder's lock."""
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            if sys.platform == "linux":  # it can ask without taking the lock from a run that is starting
                question = FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
                return FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, question))[0] == fcntl.F_UNLCK
            lock(file)
            return True
    except OSError:
        return False


def close_inherited() -> None:
    """A forked worker shares its parent's open files, and would keep the lock if it outlived it."""
    for file in list(held):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=close_inherited)
