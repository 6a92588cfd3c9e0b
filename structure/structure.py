"""The four parts that make a task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from concern.config.slots import Objection, Role
from concern.roles import Measurer, Metric, ModelBuilder, Plotter, Representer, Visualizer
from structure.metrics import metric_objections


@dataclass(kw_only=True)
class Structure:
    """What is trained, and how its work is judged.

    Args:
        builder: Makes the model.
        representer: Turns a prediction into the output; without one they are the same.
        measurer: Scores outputs, and may be from torchmetrics; without one, validation reports the loss.
        visualizer: Draws outputs with `visualize`, or the model alone with `plot`.
    """

    builder: Annotated[ModelBuilder, Role("builder", default="Builder")]
    representer: Representer | None = None
    measurer: Measurer | Annotated[Metric, Role("measurer")] | None = None
    visualizer: Visualizer | Annotated[Plotter, Role("visualizer")] | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        return metric_objections(arguments.get("measurer"))
