"""Running a user's code in a throwaway forked process, so that it changes nothing in the calling process."""

import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch

from concern.errors import UndeclaredError
from concern.isolation import isolate

T = TypeVar("T")

TIMEOUT_SECONDS = 30
CAN_FORK = sys.platform == "linux"


def run_in_fork(work: Callable[[], T], timeout: float = TIMEOUT_SECONDS, isolated: bool = False) -> T | None:
    """Call `work` in a forked subprocess, and return its result, or None if it fails or times out.

    The fork keeps the work from changing any object in this process. An UndeclaredError from the work is
    re-raised here. The work cannot use a GPU, and what it prints or logs is dropped. Only Linux forks safely,
    so on any other system the result is None. Work that is `isolated` fails if it would write to a file or
    to shared memory, or use a connection of this process.
    """
    if not CAN_FORK:
        return None
    receiver, sender = Pipe(duplex=False)
    with receiver:
        with sender:
            try:
                child = os.fork()
            except OSError:
                return None
            if not child:
                answer_and_exit(work, sender, isolated)
        try:
            result = pickle.loads(receiver.recv_bytes()) if receiver.poll(timeout) else None
        except Exception:  # The child has ended without an answer, or with one that cannot be read here.
            result = None
        finally:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if isinstance(result, UndeclaredError):
        raise result
    return result


def answer_and_exit(work: Callable[[], Any], sender: Connection, isolated: bool) -> NoReturn:
    """In a forked child, call `work`, send its result to the parent, and exit without any clean-up.

    With `isolated`, the child is first prevented from writing to files and shared memory.
    """
    try:
        logging.disable()
        # The output is discarded until this process exits, so the file is never closed.
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
        torch.set_num_threads(1)  # The parent's thread pool does not exist here.
        if isolated:
            isolate(kept_descriptor=sender.fileno())
        try:
            result = work()
        except UndeclaredError as error:
            result = error
        sender.send_bytes(pickle.dumps(result))
    finally:
        os._exit(0)
