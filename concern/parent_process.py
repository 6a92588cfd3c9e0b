"""Ending a process when the one that started it is signalled or killed."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

PARENT_PID_VARIABLE = "LABRIG_PARENT"  # A labrig command that starts others puts its process id here.
POLL_SECONDS = 0.1


def pass_signal(child: int, number: int) -> None:
    """Send signal `number` to the process whose id is `child`, unless that process has ended."""
    # On Windows, Ctrl-C reaches the child through the console, and sending it would kill it before it saves.
    if sys.platform == "win32" and number == signal.SIGINT:
        return
    with suppress(ProcessLookupError):
        os.kill(child, number)


def exit_with_parent(parent: int) -> None:
    """Start a thread that ends this process as soon as its parent, whose id is `parent`, has died."""

    def poll_parent() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    # On Windows getppid() does not change when the parent dies, and may name a launcher stub.
    if os.name == "posix":
        threading.Thread(target=poll_parent, daemon=True).start()


def exit_with_launcher() -> None:
    """If another labrig command started this process, end this process when that command dies."""
    if parent := os.environ.pop(PARENT_PID_VARIABLE, None):
        exit_with_parent(int(parent))
