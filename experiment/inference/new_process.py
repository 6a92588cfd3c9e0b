"""A Python subprocess that loads an export without labrig and without the user's code, to check it.

In the exporting process, a broken export might still load, thanks to what that process has imported or
patched.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from experiment.inference import outside

MAX_MESSAGE_CHARACTERS = 600


class OutsideError(Exception):
    """Loading or running an export for a check failed, or the subprocess that was doing so ended."""


class NewProcess:
    """A subprocess that runs `outside.py`, which loads and runs exported models on request."""

    def __init__(self, *libraries: str) -> None:
        """Start the subprocess without waiting for it. It imports the `libraries` right away."""
        self.process = subprocess.Popen(
            # With -P, modules in the script's folder cannot hide those of a library.
            [sys.executable, "-P", outside.__file__, *libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # The reference outputs come from the CPU too.
        )

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `outside.Opener` in the subprocess. Return its result, or raise OutsideError."""
        assert self.process.stdin and self.process.stdout
        # The request is pickled twice, so that the subprocess reads all of it even if unpickling fails.
        request = pickle.dumps((method, arguments))
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            result, message = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise OutsideError(f"the process ended with the status {self.process.returncode}") from None
        if message:
            raise OutsideError(message[:MAX_MESSAGE_CHARACTERS])
        return result

    def close(self) -> None:
        """Kill the subprocess, close its pipes, and wait for it to exit."""
        self.process.kill()
        with suppress(OSError), self.process:  # Leaving the block closes the pipes, and waits.
            pass


@contextmanager
def new_process(*libraries: str) -> Iterator[NewProcess]:
    """Yield a subprocess for checking exports, which imports `libraries`, and kill it after the block.

    Enter the block before any slow work, so that the subprocess's imports overlap with that work.
    """
    process = NewProcess(*libraries)
    try:
        yield process
    finally:
        process.close()
