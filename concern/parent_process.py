"""Forwarding signals to a child process, and ending a child process when its parent dies."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

PARENT_PID_VARIABLE = "LABRIG_PARENT"  # A labrig command that starts others puts its process id here.
POLL_SECONDS = 0.1


def pass_signal(child_pid: int, signal_number: int) -> None:
    """Send a signal to a child process, unless that process has already ended."""
    # On Windows the console already sends Ctrl-C to the child, and os.kill would end it before it can save.
    if sys.platform == "win32" and signal_number == signal.SIGINT:
        return
    with suppress(ProcessLookupError):
        os.kill(child_pid, signal_number)


def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that ends this process as soon as its parent dies. On Windows, do nothing."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    # On Windows getppid() does not change when the parent dies, and may name a launcher stub.
    if os.name == "posix":
        threading.Thread(target=poll_parent, daemon=True).start()


def exit_with_launcher() -> None:
    """If another labrig command started this process, end this process when that command dies."""
    if parent_pid := os.environ.pop(PARENT_PID_VARIABLE, None):
        exit_with_parent(int(parent_pid))
