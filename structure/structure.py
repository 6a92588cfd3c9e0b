"""The four parts that make a task."""

from dataclasses import dataclass
from typing import Annotated

from concern.config.slots import Role
from concern.roles import Measurer, ModelBuilder, Plotter, Representer, Visualizer


@dataclass(kw_only=True)
class Structure:
    """What is trained, and how its work is judged.

    Args:
        builder: Makes the model.
        representer: Turns a prediction into the output; without one they are the same.
        measurer: Scores outputs; without one, validation reports the loss.
        visualizer: Draws outputs with `visualize`, or the model alone with `plot`.
    """

    builder: Annotated[ModelBuilder, Role("builder", default="Builder")]
    representer: Representer | None = None
    measurer: Measurer | None = None
    visualizer: Visualizer | Annotated[Plotter, Role("visualizer")] | None = None
