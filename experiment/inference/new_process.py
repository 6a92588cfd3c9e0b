"""A new Python process that opens an export without labrig and without the user's code.

In the exporting process, a file could open only because of what that process has imported or changed.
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
    """A request to the new process failed there, or the process ended."""


class NewProcess:
    """A process that runs `outside.py`. It imports `libraries` at once, while this process goes on."""

    def __init__(self, *libraries: str) -> None:
        self.process = subprocess.Popen(
            # With -P, modules in the script's folder cannot hide those of a library.
            [sys.executable, "-P", outside.__file__, *libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # The answers to compare with come from the CPU.
        )

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `outside.Opener` in the process, and return its result or raise OutsideError."""
        assert self.process.stdin and self.process.stdout
        # The request is pickled twice, so that the process reads all of it even if it cannot unpickle it.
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
        self.process.kill()
        with suppress(OSError), self.process:  # Leaving the block closes the pipes, and waits.
            pass


@contextmanager
def new_process(*libraries: str) -> Iterator[NewProcess]:
    """Yield a NewProcess, and end it afterwards. Start it before slow work, which then hides its imports."""
    process = NewProcess(*libraries)
    try:
        yield process
    finally:
        process.close()
