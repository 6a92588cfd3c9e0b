"""Noticing that a run has stopped moving, and finding out where each of its processes is."""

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

WARNING_SECONDS = 300  # without `hang_timeout`
ANSWER_SECONDS = 2.0
FRAMES = 20  # the innermost of a stack
NO_ANSWER = "does not answer: it is suspended or cut off, or in native code that holds Python's lock"


@dataclass
class Pulse:
    """When this process last got somewhere: to a step, to a validation batch, or past a message."""

    time: float = field(default_factory=monotonic)
    step: int | None = None  # the last that was finished

    def beat(self) -> None:
        self.time = monotonic()


class HangWatch:
    """A thread in each process. The first to miss its pulse asks all for their stacks, through the store.

    Args:
        timeout: The seconds after which the run is ended. Without it there is only a warning.
    """

    def __init__(self, watchdog: Watchdog, pulse: Pulse, timeout: float | None) -> None:
        self.watchdog, self.pulse, self.timeout = watchdog, pulse, timeout
        self.store, self.rank, self.size = watchdog.store, watchdog.rank, watchdog.size
        self.watched_thread = threading.get_ident()
        self.done = threading.Event()
        self.reports = 0  # so far, by any process
        self.reported_beat: float | None = None  # one standstill is reported once

    @contextmanager
    def running(self) -> Iterator[None]:
        # A call to the store never returns if its host is the process that hangs, so the clock makes none.
        jobs = [self.watch_clock, self.answer] if self.store else [self.watch_clock]
        threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.done.set()
            for thread in threads:
                thread.join(ANSWER_SECONDS)

    def watch_clock(self) -> None:
        limit, awake = self.timeout or WARNING_SECONDS, monotonic()
        while not self.done.wait(POLL_SECONDS):
            if monotonic() - awake > limit:  # the whole job was suspended, as by Ctrl-Z or a scheduler
                self.pulse.beat()
            # Read first: `answer` marks a standstill as reported, and only then counts the report.
            number = self.reports + 1
            if monotonic() - self.pulse.time > limit and self.pulse.time != self.reported_beat:
                self.reported_beat = self.pulse.time
                self.report(f"there was no progress for {limit:g} s", number)
            awake = monotonic()

    def report(self, heading: str, number: int) -> None:
        places = {self.rank: self.own_place()}
        if self.store:
            asking = threading.Thread(target=self.ask, args=(places, number), daemon=True)
            asking.start()
            asking.join(2 * ANSWER_SECONDS)
        if not places:  # another process was first
            return
        listing = "\n".join(describe(dict(places), self.size))
        if not self.timeout:
            log.warning(f"{heading}; set `hang_timeout` to end such a run\n{listing}")
            return
        print(f"error: {heading} (`hang_timeout`)\n{listing}", file=sys.stderr, flush=True)
        self.watchdog.end_all(f"{heading} (`hang_timeout`)\n{listing}")

    def ask(self, places: dict[int, str], number: int) -> None:
        """Adds the others' places, or clears them all if another process is asking already."""
        assert self.store
        deadline = monotonic() + ANSWER_SECONDS
        with suppress(RuntimeError):
            if self.store.add(f"hang/{number}", 1) > 1:
                places.clear()
                return
            while len(places) < self.size and monotonic() < deadline:
                sleep(POLL_SECONDS / 4)
                for rank in set(range(self.size)) - places.keys():
                    if self.store.check([f"hang/{number}/{rank}"]):
                        places[rank] = self.store.get(f"hang/{number}/{rank}").decode()

    def answer(self) -> None:
        assert self.store
        with suppress(RuntimeError):  # the watchdog tells of a lost store
            while not self.done.wait(POLL_SECONDS):
                if self.store.check([f"hang/{self.reports + 1}"]):
                    self.reported_beat = self.pulse.time
                    self.store.set(f"hang/{self.reports + 1}/{self.rank}", self.own_place())
                    self.reports += 1

    def own_place(self) -> str:
        step = "before the first step" if self.pulse.step is None else f"after step {self.pulse.step}"
        stack = traceback.format_stack(sys._current_frames()[self.watched_thread], FRAMES)
        text = f"on {socket.gethostname()}, {step}:\n{''.join(stack).rstrip()}"
        return text.encode(errors="replace").decode()


def is_waiting(place: str) -> bool:
    """Whether the stack ends in a message between the processes."""
    return "distributed" in place.rpartition('File "')[2]


def describe(places: dict[int, str], size: int) -> Iterator[str]:
    """Processes in the same place are listed together. The fewest come first: the rest wait for them."""
    ranks: dict[str, list[int]] = {}
    for rank in range(size):
        ranks.setdefault(places.get(rank, NO_ANSWER), []).append(rank)
    for place, alike in sorted(ranks.items(), key=lambda item: (len(item[1]), is_waiting(item[0]))):
        yield f"{'process' if len(alike) == 1 else 'each of processes'} {', '.join(map(str, alike))} {place}"
