"""Reading what Linux shows of a running process in /proc.

A process may be invisible: it has ended, belongs to another user, or lies outside this container.
"""

import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProcessStatus:
    """The fields of /proc/PID/stat that show how a process is attached to a terminal."""

    pid: int
    parent_pid: int
    session_id: int
    has_terminal: bool
    ignored_signals: int  # Bit N - 1 is set if the process ignores signal N.

    @property
    def owns_terminal(self) -> bool:
        """Whether the process has a terminal and leads its session: the terminal was opened for it."""
        return self.has_terminal and self.session_id == self.pid

    @property
    def is_interactive_shell(self) -> bool:
        """Whether the process seems to be an interactive shell: it has a terminal and ignores SIGTSTP.

        An interactive shell ignores Ctrl-Z, which is meant for its jobs. A shell that runs a script does not.
        """
        return self.has_terminal and bool(self.ignored_signals & (1 << (signal.SIGTSTP - 1)))


def read_status(pid: int) -> ProcessStatus | None:
    """Return the status of a process from /proc/PID/stat, or None if that file cannot be read."""
    text = read_proc_file(pid, "stat")
    if not text:
        return None
    fields = text.rpartition(")")[2].split()  # The program's name, in brackets, may contain spaces.
    return ProcessStatus(
        pid=pid,
        parent_pid=int(fields[1]),
        session_id=int(fields[3]),
        has_terminal=fields[4] != "0",
        ignored_signals=int(fields[30]),
    )


def ancestors() -> Iterator[ProcessStatus]:
    """Yield the status of this process's parent, grandparent and so on, as far as /proc shows them."""
    status = read_status(os.getppid())
    while status is not None:
        yield status
        status = read_status(status.parent_pid)


def read_initial_environment(pid: int) -> dict[str, str] | None:
    """Return the environment that a process was started with, or None if /proc does not show it."""
    text = read_proc_file(pid, "environ")
    if not text:
        return None
    entries = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, _, value in entries}


def read_proc_file(pid: int, name: str) -> str:
    """Return the text of /proc/PID/NAME, or an empty string if it cannot be read."""
    try:
        return os.fsdecode(Path("/proc", str(pid), name).read_bytes())
    except OSError:
        return ""
