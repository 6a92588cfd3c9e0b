"""Writing to standard output and standard error, even if they are closed or their reader has gone."""

import os
import select
import sys
from contextlib import suppress
from typing import TextIO

from concern.errors import WriteError

BLOCKED_SECONDS = 0.5  # An output that takes nothing for this long counts as blocked.


def reopen_closed_stdio() -> None:
    """Connect standard input, output and error to the null device if they are closed.

    Some schedulers start a job with them closed. The next file to be opened would then get such a descriptor,
    and a library's messages would go into that file.
    """
    # Opening a file always takes the lowest descriptor that is free.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        output = getattr(sys, name)
        if output is None or getattr(output, "closed", False):
            # The file replaces a standard stream, so it stays open for the life of the process.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8", errors="replace"))  # noqa: PTH123, SIM115


def redirect_to_null(output: TextIO) -> None:
    """Redirect standard output or standard error to the null device, after a write to it has failed.

    Otherwise every later flush would fail too, including the flushes before a fork and at exit.
    """
    with suppress(OSError, ValueError), open(os.devnull, "wb") as null:  # noqa: PTH123 - devnull is a string.
        os.dup2(null.fileno(), output.fileno())


def blocked_outputs() -> list[TextIO]:
    """Return those of standard output and standard error that take nothing, as when a pipe is not read."""
    blocked: list[TextIO] = []
    for output in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):  # The output may be closed, and Windows can ask only sockets.
            if not select.select([], [output], [], BLOCKED_SECONDS)[1]:
                blocked.append(output)
    return blocked


def drop_blocked_outputs() -> None:
    """Redirect the blocked outputs to the null device, so that they cannot keep a command from stopping.

    A write that is already waiting goes there too, once a signal has interrupted it.
    """
    for output in blocked_outputs():
        redirect_to_null(output)


def print_result(text: str, end: str = "\n") -> None:
    """Print a command's result to standard output. Raise WriteError if that fails, as on a full disk."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        redirect_to_null(sys.stdout)
        raise WriteError("to standard output", error) from None


def print_message(text: str) -> None:
    """Print a message to standard error. If that cannot be written, drop the message rather than fail."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        redirect_to_null(sys.stderr)
