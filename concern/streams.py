"""Standard streams that are closed, as under some schedulers, or whose reader has gone."""

import os
import sys
from contextlib import suppress
from typing import TextIO


def open_closed_streams() -> None:
    """Send them to the null device.

    A closed descriptor would go to the next file that is opened, and a library's messages into that file.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # it is always the lowest that is free
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False):
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8", errors="replace"))  # noqa: PTH123, SIM115


def silence(stream: TextIO) -> None:
    """For one that cannot be written. Every later flush would fail too, as before a fork or at the exit."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())


def tell(text: str) -> None:
    """Print a message. That nobody reads it is no reason to fail."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr)
