"""A writer that keeps a run's values in memory."""

from collections.abc import Mapping
from typing import Any


class MemoryWriter:
    """Keep every recorded row in `history`, a list of dicts with `step`, `split` and the values."""

    def __init__(self) -> None:
        self.history: list[dict[str, Any]] = []

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        """Add a row with these values to `history`."""
        self.history.append({"step": step, "split": split, **values})

    def state_dict(self) -> dict[str, Any]:
        """Return the rows for a checkpoint, so that a resumed run still has the earlier ones."""
        return {"history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
