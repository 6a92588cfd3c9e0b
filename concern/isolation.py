"""Keeping a forked process on Linux from changing what it shares with its parent, such as a cache on disk.

This guards against accidents, but it is not a sandbox: a library in C can still create a file.
"""

import ctypes
import faulthandler
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch


def isolate(kept_descriptor: int) -> None:
    """Make this forked process fail or exit whenever it would write to a file or to shared memory.

    Its inherited connections are cut too, except for `kept_descriptor`, the pipe that carries its result.
    """
    import resource  # Windows has no such module.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    sys.dont_write_bytecode = True
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        if int(name) != kept_descriptor:
            with suppress(OSError):  # The descriptor that listed the folder is closed by now.
                detach_descriptor(int(name))
    protect_shared_memory()
    sys.addaudithook(exit_before_writing)
    # These two write from C++, which raises no audit event.
    torch.save = exit_at_once
    if cv2 := sys.modules.get("cv2"):
        vars(cv2)["imwrite"] = exit_at_once


def detach_descriptor(descriptor: int) -> None:
    """Stop a forked process from affecting its parent through an inherited file descriptor.

    A regular file is reopened read-only, with its own offset. A folder is left alone. Anything else, such as
    a socket, is replaced by /dev/null.
    """
    link = Path(f"/proc/self/fd/{descriptor}")
    if link.is_dir():
        return
    if link.is_file() and descriptor > 2:  # The standard streams must stay writable.
        replacement = os.open(link, os.O_RDONLY)
        os.lseek(replacement, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    else:
        replacement = os.open(os.devnull, os.O_RDWR)
    if replacement != descriptor:
        os.dup2(replacement, descriptor)
        os.close(replacement)


def protect_shared_memory() -> None:
    """Make shared tensors and memory-mapped files read-only, so that writing to one ends this process."""
    mprotect = ctypes.CDLL(None).mprotect
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        if permissions == b"rw-s":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)


def exit_before_writing(event: str, arguments: tuple[Any, ...]) -> None:
    """End this process if an audit event announces that a file is about to be written, moved or removed."""
    if event in ("os.remove", "os.rename"):
        exit_at_once()
    if event == "open":
        file, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_CREAT) and not isinstance(file, int) and file != os.devnull:
            exit_at_once()


def exit_at_once(*arguments: Any, **keywords: Any) -> NoReturn:
    """End this process. An exception would let the user's handlers run, which may clean up real files."""
    os._exit(0)
