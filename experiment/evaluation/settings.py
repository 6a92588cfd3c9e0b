"""The `validation` and `evaluation` sections."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from concern.config.slots import Objection
from concern.interval import Interval
from data.loading.loader import DataLoader, require_loader


@dataclass(kw_only=True)
class ValidationSettings:
    """What is scored, and when.

    Args:
        data_loaders: The loaders by name. The first gives the score that `best` follows.
        interval: How often training validates. It always does so after the last step too.
        exempt: There is no validation up to this step.
        enabled: False skips this section in training.
        loss: Whether to report the loss as well as the measurer's scores.
        visualize: Whether to save the visualizer's pictures.
        max_pictures: The most pictures that training saves for each loader at each validation.
        resume: The checkpoint that `labrig eval` scores: `final`, `best` or a path.
    """

    data_loaders: dict[str, DataLoader] = field(default_factory=dict)
    interval: Interval = Interval(100)
    exempt: int = -1
    enabled: bool = True
    loss: bool = False
    visualize: bool = False
    max_pictures: PositiveInt = 8
    resume: Literal["final", "best"] | Path | None = None

    def __post_init__(self) -> None:
        for name, loader in self.data_loaders.items():
            require_loader(loader, f"data_loaders.{name}")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection to a loader whose name metrics.jsonl uses for the training losses."""
        if "train" in arguments.get("data_loaders", ()):
            problem = "`train` names the training losses in metrics.jsonl"
            yield Objection("data_loaders", problem, "call the loader `train_set`")


class EvaluationSettings(ValidationSettings):
    """What is scored after training, with the best checkpoint, and by `labrig eval`."""
