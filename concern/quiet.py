"""Hiding a library's warnings, from any number of threads."""

import os
import threading
import warnings
from contextlib import ExitStack


class IgnoringWarnings:
    """A context manager that hides Python's warnings, and that several threads may be inside at once.

    Two threads whose `catch_warnings` blocks overlap can leave all warnings off permanently. So the threads
    share one such block, which is opened by the first thread to enter and closed by the last thread to leave.
    """

    def __init__(self) -> None:
        """Start with no thread inside the context, and arrange for a forked child to forget other threads."""
        self.lock = threading.Lock()
        self.open_blocks = 0
        self.stack = ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget_other_threads)

    def forget_other_threads(self) -> None:
        """Reset the state in a forked child process, which turns warnings back on.

        The threads that were inside the context do not exist in the child, so they would never leave it.
        """
        self.lock = threading.Lock()
        self.open_blocks = 0
        self.stack.close()

    def __enter__(self) -> None:
        with self.lock:
            if not self.open_blocks:
                self.stack.enter_context(warnings.catch_warnings(action="ignore"))
            self.open_blocks += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.open_blocks -= 1
            if not self.open_blocks:
                self.stack.close()


IGNORING_WARNINGS = IgnoringWarnings()
