"""Running averages and timings."""

from collections import defaultdict
from time import perf_counter
from typing import Any


class AverageMeter:
    """A weighted mean, with the last value that went into it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val = 0.0
        self.sum = 0.0
        self.count: float = 0

    def update(self, val: float, n: float = 1) -> "AverageMeter":
        self.val = val
        self.sum += val * n
        self.count += n
        return self

    @property
    def avg(self) -> float:
        return self.sum / self.count if self.count else 0.0


class RunningMeans:
    """Means by name. Tensors stay on their device until `take`."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}
        self.weights: dict[str, float] = {}

    def add(self, name: str, value: Any, weight: float = 1) -> None:
        weighted = value if weight == 1 else value * weight
        self.sums[name] = self.sums.get(name, 0) + weighted
        self.weights[name] = self.weights.get(name, 0) + weight

    def merge(self, state: dict[str, Any]) -> None:
        """Add the sums in another RunningMeans' `state_dict` to these."""
        for name, total in state["sums"].items():
            self.sums[name] = self.sums.get(name, 0) + total
            self.weights[name] = self.weights.get(name, 0) + state["weights"][name]

    def take(self) -> dict[str, float]:
        """Return the means so far, and reset them."""
        means = {name: float(total) / self.weights[name] for name, total in self.sums.items()}
        self.sums, self.weights = {}, {}
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.weights = state["sums"], state["weights"]


class PhaseTimer:
    """Seconds by phase. Each `lap` credits a phase with the time since the lap before."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.mark = perf_counter()

    def restart(self) -> None:
        self.seconds.clear()
        self.mark = perf_counter()

    def lap(self, phase: str) -> None:
        now = perf_counter()
        self.seconds[phase] += now - self.mark
        self.mark = now
