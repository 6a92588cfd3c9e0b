"""Running averages and timings."""

from collections import defaultdict
from time import perf_counter
from typing import Any


class AverageMeter:
    """A running weighted mean. `avg` is the mean, and `val` is the last value that was added."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val = 0.0
        self.sum = 0.0
        self.count: float = 0

    def update(self, val: float, n: float = 1) -> "AverageMeter":
        """Add a value with the weight `n`, such as the size of its batch, and return the meter."""
        self.val = val
        self.sum += val * n
        self.count += n
        return self

    @property
    def avg(self) -> float:
        """The weighted mean, or 0 if nothing was added."""
        return self.sum / self.count if self.count else 0.0


class RunningMeans:
    """Several weighted means, each under a name.

    Tensors stay on their device until `take` is called, so `add` causes no GPU sync.
    """

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}
        self.weights: dict[str, float] = {}

    def add(self, name: str, value: Any, weight: float = 1) -> None:
        """Add a number or a scalar tensor to the mean of that name."""
        weighted = value if weight == 1 else value * weight
        self.sums[name] = self.sums.get(name, 0) + weighted
        self.weights[name] = self.weights.get(name, 0) + weight

    def merge(self, state: dict[str, Any]) -> None:
        """Add in the sums and weights of another RunningMeans, given as its `state_dict()`."""
        for name, total in state["sums"].items():
            self.sums[name] = self.sums.get(name, 0) + total
            self.weights[name] = self.weights.get(name, 0) + state["weights"][name]

    def take(self) -> dict[str, float]:
        """Return each mean as a float, by name, and reset all the means."""
        means = {name: float(total) / self.weights[name] for name, total in self.sums.items()}
        self.sums, self.weights = {}, {}
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.weights = state["sums"], state["weights"]


class PhaseTimer:
    """A stopwatch that adds up the seconds spent in each phase of a step, such as `data` or `forward`."""

    def __init__(self) -> None:
        """Start the stopwatch, with no seconds counted for any phase."""
        self.seconds: dict[str, float] = defaultdict(float)
        self.mark = perf_counter()

    def restart(self) -> None:
        """Reset the totals of all phases, and start the next lap now."""
        self.seconds.clear()
        self.mark = perf_counter()

    def lap(self, phase: str) -> None:
        """Add the time since the previous lap to the seconds of `phase`."""
        now = perf_counter()
        self.seconds[phase] += now - self.mark
        self.mark = now
