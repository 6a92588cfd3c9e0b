"""Taking one piece of work from eager runs to replays, and back if it cannot stay there."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from experiment.training.graphs.cuda import CaptureError, Capturer, Pool
from experiment.training.graphs.host_state import HostState
from experiment.training.graphs.side_effects import side_effects

T = TypeVar("T")

MOST_FAILURES = 5  # in a row; then the work stays eager
WORTH_REPLAYS = 10  # a graph that is out of date sooner counts as a failure


class Replayer(Generic[T]):
    """The first run is watched, the second is captured, and the rest are replayed.

    The work must have run before, so that whatever it sets up only once is there. It starts over when
    anything in `roots` changes.
    """

    def __init__(
        self, capturer: Capturer, pool: Pool, roots: dict[str, Any], give_up: Callable[[str], None]
    ) -> None:
        self.capturer, self.pool, self.roots, self.give_up = capturer, pool, roots, give_up
        self.state: HostState | None = None  # once a watched run has shown nothing wrong
        self.replay: Callable[[], None] | None = None
        self.result: Any = None
        self.replays = self.failures = 0

    def is_ready(self) -> bool:
        """Whether the next run can be a replay, perhaps after a capture."""
        if self.state and (path := self.state.change()):
            self.fail(f"`{path}` keeps changing between steps; make it a buffer, and change that in place")
        elif self.state and self.state.has_new_hooks():
            self.fail("hooks keep being registered on tensors or modules; register them once")
        return self.state is not None

    def watch(self, work: Callable[[], T], objection: Callable[[], str | None] = lambda: None) -> T:
        """`objection` is asked afterwards for any other reason against a replay."""
        if self.failures >= MOST_FAILURES:
            with self.capturer.on_stream():
                return work()
        state = HostState(self.roots, self.capturer.device)
        with self.capturer.on_stream(), side_effects(self.capturer) as effects:
            result = work()
        if path := state.change():
            effects.append(f"the step changes `{path}`; make it a buffer, and change that in place")
        if reason := objection():
            effects.append(reason)
        if effects:
            self.fail(effects[0])
        else:
            self.state = state
        return result

    def capture(self, work: Callable[[], T]) -> bool:
        try:
            self.replay, self.result = self.capturer.capture(work, self.pool)
        except CaptureError as error:
            self.fail(str(error))
        return self.replay is not None

    def run(self, work: Callable[[], T], captured_work: Callable[[], T] | None = None) -> T:
        if self.is_ready() and (self.replay or self.capture(captured_work or work)):
            return self.replayed()
        return self.watch(work)

    def replayed(self) -> T:
        """The same object each time, whose tensors are written anew."""
        assert self.replay
        self.replay()
        self.replays += 1
        return self.result

    def fail(self, reason: str) -> None:
        self.failures = 0 if self.replays >= WORTH_REPLAYS else self.failures + 1
        self.state, self.replay, self.result, self.replays = None, None, None, 0
        if self.failures == MOST_FAILURES:
            self.give_up(reason)
