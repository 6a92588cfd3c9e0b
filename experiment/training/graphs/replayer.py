"""Switching a function from eager execution to CUDA graph replay, and back when its graph becomes stale."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from experiment.training.graphs.cuda import CaptureError, Capturer, MemoryPool
from experiment.training.graphs.host_state import HostSnapshot
from experiment.training.graphs.side_effects import recording_side_effects

T = TypeVar("T")

MAX_FAILURES = 5  # After this many in a row, the work stays eager.
MIN_USEFUL_REPLAYS = 10  # A graph that goes out of date sooner counts as a failure.
USE_A_BUFFER = "make it a buffer, and change that in place"


class Replayer(Generic[T]):
    """Runs a function (the "work") repeatedly, through a CUDA graph once that is known to be safe.

    The first run is eager, and is checked for side effects. The second is captured, and the rest are
    replayed. The work must already have run once elsewhere, so that its one-time initialization is done.

    Args:
        roots: The objects that the work depends on, by name. If anything in them changes, the graph is
            dropped, and the work is checked and captured anew.
        on_giving_up: This is called with the reason when the work has failed too often and stays eager.
    """

    def __init__(
        self, capturer: Capturer, pool: MemoryPool, roots: dict[str, Any], on_giving_up: Callable[[str], None]
    ) -> None:
        """Prepare to capture a function as a CUDA graph, which is dropped if anything in `roots` changes.

        `on_giving_up` is called with the reason if the function has failed too often, and stays eager.
        """
        self.capturer = capturer
        self.pool = pool
        self.roots = roots
        self.on_giving_up = on_giving_up
        self.snapshot: HostSnapshot | None = None  # This is set once a checked run has shown nothing wrong.
        self.replay_graph: Callable[[], None] | None = None
        self.result: Any = None
        self.replay_count = 0
        self.failure_count = 0

    def run(self, work: Callable[[], T], work_to_capture: Callable[[], T] | None = None) -> T:
        """Return the work's result, from a replay if possible and from an eager run otherwise.

        If `work_to_capture` is given, it is captured into the CUDA graph instead of `work`.
        """
        self.drop_if_stale()
        if self.is_checked and not self.is_captured:
            self.capture(work_to_capture or work)
        return self.replay() if self.is_captured else self.run_checked(work)

    @property
    def is_checked(self) -> bool:
        """Whether an eager run has shown that the work can be replayed, and nothing has changed since."""
        return self.snapshot is not None

    @property
    def is_captured(self) -> bool:
        """Whether there is a graph to replay."""
        return self.replay_graph is not None

    def drop_if_stale(self) -> None:
        """Discard the CUDA graph if a Python value that it depends on has changed, or a hook was registered.

        The next run is then eager, and is checked again.
        """
        if self.snapshot is None:
            return
        if path := self.snapshot.find_change():
            self.start_over(f"`{path}` keeps changing between steps; {USE_A_BUFFER}")
        elif self.snapshot.has_new_hooks():
            self.start_over("hooks keep being registered on tensors or modules; register them once")

    def run_checked(self, work: Callable[[], T], find_obstacle: Callable[[], str | None] = lambda: None) -> T:
        """Run the work eagerly and return its result, while checking whether a replay would do the same.

        `find_obstacle` is called afterwards, and returns any further reason against a replay. After
        MAX_FAILURES failures in a row, the work just runs eagerly, without the check.
        """
        if self.failure_count >= MAX_FAILURES:
            with self.capturer.on_stream():
                return work()
        snapshot = HostSnapshot(self.roots, self.capturer.device, ignored=self)
        with self.capturer.on_stream(), recording_side_effects(self.capturer) as obstacles:
            result = work()
        if path := snapshot.find_change():
            obstacles.append(f"the step changes `{path}`; {USE_A_BUFFER}")
        if obstacle := find_obstacle():
            obstacles.append(obstacle)
        if obstacles:
            self.start_over(obstacles[0])
        else:
            self.snapshot = snapshot
        return result

    def capture(self, work: Callable[[], T]) -> None:
        """Capture the work into a graph, without running it. `is_captured` then says whether that worked."""
        try:
            self.replay_graph, self.result = self.capturer.capture(work, self.pool)
        except CaptureError as error:
            self.start_over(str(error))

    def replay(self) -> T:
        """Replay the graph and return its result: always the same object, with new tensor values."""
        assert self.replay_graph
        self.replay_graph()
        self.replay_count += 1
        return self.result

    def start_over(self, reason: str) -> None:
        """Drop the graph, so that the next run is checked again. Give up after too many failures in a row.

        A graph that was replayed at least MIN_USEFUL_REPLAYS times does not count as a failure. `reason` is
        passed to `on_giving_up`.
        """
        self.failure_count = 0 if self.replay_count >= MIN_USEFUL_REPLAYS else self.failure_count + 1
        self.snapshot = None
        self.replay_graph = None
        self.result = None
        self.replay_count = 0
        if self.failure_count == MAX_FAILURES:
            self.on_giving_up(reason)
