"""Ending a process when the one that started it is killed."""

import os
import threading
import time

PARENT = "LABRIG_PARENT"  # the process id, from a labrig command that starts others
POLL_SECONDS = 0.1


def end_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    if os.name == "posix":  # elsewhere a parent's id outlives it, and may be a shim's
        threading.Thread(target=watch, daemon=True).start()


def end_with_starter() -> None:
    if parent := os.environ.pop(PARENT, None):
        end_with(int(parent))
