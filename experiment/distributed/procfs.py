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
    """The fields of /proc/PID/stat that tell how a process is attached to a terminal."""

    pid: int
    parent_pid: int
    session_id: int
    has_terminal: bool
    ignored_signals: int  # Bit N - 1 is set if the process ignores signal N.

    @property
    def owns_terminal(self) -> bool:
        """Whether a terminal was opened for this very process, which therefore leads its session."""
        return self.has_terminal and self.session_id == self.pid

    @property
    def is_interactive_shell(self) -> bool:
        """Whether the process controls jobs on a terminal.

        An interactive shell ignores Ctrl-Z, which is meant for its jobs. A shell that runs a script does not.
        """
        return self.has_terminal and bool(self.ignored_signals & (1 << (signal.SIGTSTP - 1)))


def read_status(pid: int) -> ProcessStatus | None:
    """Return the status of a process, or None if the process is invisible."""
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
    """Yield the status of this process's parent, then of its grandparent, and so on while
    they are visible.
    """
    status = read_status(os.getppid())
    while status is not None:
        yield status
        status = read_status(status.parent_pid)


def read_initial_environment(pid: int) -> dict[str, str] | None:
    """Return the environment variables that a process was started with, or None if it is invisible."""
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
