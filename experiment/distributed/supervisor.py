"""A small program that ends a hung process from outside, when none of that process's threads can run.

Native code that holds Python's lock stops every thread and signal handler. The C part of a handler still
writes the signal's number to `signal.set_wakeup_fd`, which is this program's input. A thread of the
supervised process writes ALIVE there too, for as long as it can run.

The program is started with every run, so it imports only modules that cost nothing. It writes a line to its
output for each stop signal, with the signal's number and whether that signal is a repeat.
"""

import os
import select
import sys
import time

ALIVE = b"\0"
POLL_SECONDS = 0.2
MARGIN_SECONDS = 3.0  # The process's own threads get this long to end it first, with a fuller report.
COPY_SECONDS = (
    2.0  # A signal that comes again this soon is a copy, which a launcher or a shell has forwarded.
)
KILL = 9


def supervise(
    pid: int,
    timeout: float,
    patience: float,
    short_patience: float,
    fatal_signal: int,
    stop_signals: list[int],
) -> None:
    """Watch the parent process `pid` until it ends, and end it if its threads are silent for too long.

    Args:
        timeout: The seconds of silence that end the process in any case.
        patience: The seconds of silence that end it after one of the `stop_signals`.
        short_patience: The same, once a stop signal has been repeated.
        fatal_signal: The signal that makes the process print its stacks and die.
    """
    clock = last_sign = 0.0
    limit = timeout
    first_arrivals: dict[int, float] = {}
    while os.getppid() == pid:
        started = time.monotonic()
        is_readable = bool(select.select([0], [], [], POLL_SECONDS)[0])
        if is_readable or not is_suspended(pid):
            # A longer wait means that the whole job was suspended, which is no hang.
            clock += min(time.monotonic() - started, 5 * POLL_SECONDS)
        received = os.read(0, 4096) if is_readable else b""
        if is_readable and not received:
            return
        if ALIVE in received:
            last_sign = clock
        for number in set(received).intersection(stop_signals):
            if not first_arrivals:
                last_sign = clock
            is_repeat = clock - first_arrivals.setdefault(number, clock) > COPY_SECONDS
            limit = min(limit, short_patience if is_repeat else patience)
            os.write(1, b"%d %d\n" % (number, is_repeat))
        if clock - last_sign > limit + MARGIN_SECONDS:
            end_process(pid, limit, fatal_signal)
            return


def is_suspended(pid: int) -> bool:
    """Return whether /proc shows that a process was stopped, as by SIGSTOP or a debugger."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123 - pathlib is slow to import.
            return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


def end_process(pid: int, seconds: float, fatal_signal: int) -> None:
    """Say why the parent process is ended, send it `fatal_signal`, and kill it if it survives that."""
    import threading

    message = f"error: there was no progress for {seconds:g} s, in native code that holds Python's lock\n"
    # Writing blocks for ever if nobody reads the output, here and in the parent.
    threading.Thread(target=os.write, args=(2, message.encode()), daemon=True).start()
    for number in (fatal_signal, KILL):
        time.sleep(2 * POLL_SECONDS)
        if os.getppid() == pid:
            os.kill(pid, number)


if __name__ == "__main__":
    parent, fatal, *stops = map(int, sys.argv[4:])
    supervise(parent, float(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), fatal, stops)
