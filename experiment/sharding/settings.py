"""The settings under `train.sharding`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt

from concern.config.markers import Objection

Strategy = Literal["full", "hybrid"]


@dataclass(kw_only=True)
class Sharding:
    """How the parameters, their gradients and the optimizer's state are sharded across the processes.

    Args:
        strategy: `full` shards across all processes; `hybrid` within each machine, with a copy per machine.
        modules: The modules to gather one at a time, by name or class; by default the repeated blocks.
        group_size: With `hybrid`, how many processes share one copy; by default all those of a machine.
        mixed_precision: Gather the weights in the run's `precision`, and not in their own dtype.
    """

    strategy: Strategy = "full"
    modules: Sequence[str] | None = None
    group_size: PositiveInt | None = None
    mixed_precision: bool = False

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an error for the config check if `group_size` is given without `strategy: hybrid`."""
        if arguments.get("group_size") and arguments.get("strategy") != "hybrid":
            yield Objection("group_size", "`full` has one group of all processes", "add `strategy: hybrid`")


def to_sharding_settings(value: Strategy | Sharding | None) -> Sharding:
    """Return the value of `train.sharding` as a `Sharding`. The file may give only a strategy, or nothing."""
    return value if isinstance(value, Sharding) else Sharding(strategy=value or "full")
