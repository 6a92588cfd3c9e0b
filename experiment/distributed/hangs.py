"""Detecting that a run hangs, and reporting the stack of each of its processes."""

import logging
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic, sleep

from experiment.distributed.watchdog import POLL_SECONDS, Watchdog

log = logging.getLogger("labrig")

WARNING_SECONDS = 300  # Without `hang_timeout`, a warning is logged after this long.
ANSWER_SECONDS = 2.0
SHOWN_FRAMES = 20  # A report shows this many of the innermost frames of a stack.
NO_ANSWER = "does not answer: it is suspended or cut off, or in native code that holds Python's lock"


@dataclass
class Heartbeat:
    """The time of this process's last progress: a step, a validation batch, or a message to the others."""

    time: float = field(default_factory=monotonic)
    step: int | None = None  # The last step that was finished.

    def beat(self) -> None:
        """Record that the process has just made progress."""
        self.time = monotonic()


class HangDetector:
    """Threads in each process that report a run which has stopped making progress.

    The first process that notices its own lack of progress collects the stacks of all processes, through the
    `torch.distributed` store.

    Args:
        timeout: The seconds without progress after which the run is ended. With None, a hang is only logged.
    """

    def __init__(self, watchdog: Watchdog, heartbeat: Heartbeat, timeout: float | None) -> None:
        """Prepare to detect a hang of the calling thread. The run ends after `timeout` seconds of one.

        With a `timeout` of None, a hang is only logged.
        """
        self.watchdog = watchdog
        self.heartbeat = heartbeat
        self.timeout = timeout
        self.store = watchdog.store
        self.rank = watchdog.rank
        self.size = watchdog.size
        self.watched_thread = threading.get_ident()
        self.done = threading.Event()
        self.report_count = 0  # The hangs that any process has reported so far.
        self.reported_beat: float | None = None  # The heartbeat of the last hang, which is reported once.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Check for a hang in background threads while the block runs."""
        # A call to the store never returns if its host is the process that hangs, so `check_heartbeat`
        # makes no such call.
        targets = [self.check_heartbeat, self.answer_requests] if self.store else [self.check_heartbeat]
        threads = [threading.Thread(target=target, daemon=True) for target in targets]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.done.set()
            for thread in threads:
                thread.join(ANSWER_SECONDS)

    def check_heartbeat(self) -> None:
        """Keep checking the time since the last heartbeat, and report a hang when it exceeds the limit."""
        limit = self.timeout or WARNING_SECONDS
        last_check = monotonic()
        while not self.done.wait(POLL_SECONDS):
            if monotonic() - last_check > limit:  # The whole job was suspended, as by Ctrl-Z or a scheduler.
                self.heartbeat.beat()
            # The count is read first, since `answer_requests` marks a hang as reported before it
            # increments the count.
            hang_number = self.report_count + 1
            if monotonic() - self.heartbeat.time > limit and self.heartbeat.time != self.reported_beat:
                self.reported_beat = self.heartbeat.time
                self.report(f"there was no progress for {limit:g} s", hang_number)
            last_check = monotonic()

    def report(self, heading: str, hang_number: int) -> None:
        """Show every process's stack under `heading`, and end all processes if there is a timeout.

        Args:
            hang_number: 1 for the run's first hang, and so on. It is the same in all processes.
        """
        stacks = {self.rank: self.describe_main_thread()}
        if self.store:
            asking = threading.Thread(target=self.collect_stacks, args=(stacks, hang_number), daemon=True)
            asking.start()
            asking.join(2 * ANSWER_SECONDS)
        if not stacks:  # Another process noticed the hang first, and reports it.
            return
        listing = "\n".join(describe_stacks(dict(stacks), self.size))
        if not self.timeout:
            log.warning(f"{heading}; set `hang_timeout` to end such a run\n{listing}")
            return
        print(f"error: {heading} (`hang_timeout`)\n{listing}", file=sys.stderr, flush=True)
        self.watchdog.end_all(f"{heading} (`hang_timeout`)\n{listing}")

    def collect_stacks(self, stacks: dict[int, str], hang_number: int) -> None:
        """Ask the other processes for their stacks, and add those that come in time to `stacks`, by rank.

        If another process is already collecting the stacks for this hang, `stacks` is emptied instead, which
        signals to `report` that this process need not report it.
        """
        assert self.store
        deadline = monotonic() + ANSWER_SECONDS
        with suppress(RuntimeError):
            if self.store.add(f"hang/{hang_number}", 1) > 1:
                stacks.clear()
                return
            while len(stacks) < self.size and monotonic() < deadline:
                sleep(POLL_SECONDS / 4)
                for rank in set(range(self.size)) - stacks.keys():
                    if self.store.check([f"hang/{hang_number}/{rank}"]):
                        stacks[rank] = self.store.get(f"hang/{hang_number}/{rank}").decode()

    def answer_requests(self) -> None:
        """Post this process's stack in the store whenever a process reports a hang."""
        assert self.store
        with suppress(RuntimeError):  # The watchdog reports a lost store.
            while not self.done.wait(POLL_SECONDS):
                if self.store.check([f"hang/{self.report_count + 1}"]):
                    self.reported_beat = self.heartbeat.time
                    self.store.set(f"hang/{self.report_count + 1}/{self.rank}", self.describe_main_thread())
                    self.report_count += 1

    def describe_main_thread(self) -> str:
        """Return the machine's name, the last step and the current stack of the thread that trains."""
        step = "before the first step" if self.heartbeat.step is None else f"after step {self.heartbeat.step}"
        stack = traceback.format_stack(sys._current_frames()[self.watched_thread], SHOWN_FRAMES)
        text = f"on {socket.gethostname()}, {step}:\n{''.join(stack).rstrip()}"
        return text.encode(errors="replace").decode()


def is_waiting(stack: str) -> bool:
    """Return whether the stack seems to end in `torch.distributed`, as when waiting for another process.

    This is a heuristic, which only decides the order of the stacks in a report.
    """
    return "distributed" in stack.rpartition('File "')[2]


def describe_stacks(stacks: dict[int, str], size: int) -> Iterator[str]:
    """Yield a paragraph of a hang report for each distinct stack, with the ranks that have that stack.

    The stack that the fewest ranks have comes first, since the other ranks are probably waiting for those.

    Args:
        stacks: The formatted stack of each rank that answered.
        size: The world size.
    """
    ranks_by_stack: dict[str, list[int]] = {}
    for rank in range(size):
        ranks_by_stack.setdefault(stacks.get(rank, NO_ANSWER), []).append(rank)
    for stack, ranks in sorted(ranks_by_stack.items(), key=lambda item: (len(item[1]), is_waiting(item[0]))):
        subject = "process" if len(ranks) == 1 else "each of processes"
        yield f"{subject} {', '.join(map(str, ranks))} {stack}"
