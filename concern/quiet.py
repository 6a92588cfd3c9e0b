"""Hiding a library's warnings, from any number of threads."""

import os
import threading
import warnings
from contextlib import ExitStack


class IgnoringWarnings:
    """Two threads that overlap in `catch_warnings` can leave all warnings off for good, so they share one."""

    def __init__(self) -> None:
        self.lock, self.inside, self.stack = threading.Lock(), 0, ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget_other_threads)

    def forget_other_threads(self) -> None:
        self.lock, self.inside = threading.Lock(), 0
        self.stack.close()

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                self.stack.enter_context(warnings.catch_warnings(action="ignore"))
            self.inside += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                self.stack.close()


IGNORING_WARNINGS = IgnoringWarnings()
