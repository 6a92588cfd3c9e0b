"""The `structure` section: the model's builder, and the parts that evaluate its output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from concern.config.markers import Objection, Role
from concern.roles import Measurer, Metric, ModelBuilder, Plotter, Representer, Visualizer
from structure.metrics import metric_objections


@dataclass(kw_only=True)
class Structure:
    """The model that is trained, and the components that decode, score and draw its output.

    Args:
        builder: Makes the model.
        representer: Turns a prediction into the output; without one, the prediction is the output.
        measurer: Scores outputs, and may be from torchmetrics; without one, validation reports the loss.
        visualizer: Draws outputs with `visualize`, or the model alone with `plot`.
        target: For torchmetrics, the key of a dict batch that holds the target. By default it is the batch's
            only `labels`, `label` or `target`, or what `call: keywords` passes as `labels`.
        class_axis: For torchmetrics, the output's axis that holds the classes, if the shapes leave that
            ambiguous.
        logits: For torchmetrics, whether the output holds logits, and not probabilities. By default it does
            if the loss takes it as logits, or if any value of a loader lies outside 0 to 1.
        all_pairs: Whether the loss or the measurer means to broadcast each sample against all the others.
    """

    builder: Annotated[ModelBuilder, Role("builder", default="Builder")]
    representer: Representer | None = None
    measurer: Measurer | Annotated[Metric, Role("measurer")] | None = None
    visualizer: Visualizer | Annotated[Plotter, Role("visualizer")] | None = None
    target: str | None = None
    class_axis: Literal[1, -1] | None = None
    logits: bool | None = None
    all_pairs: bool = False

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield config errors for a torchmetrics measurer, and for the keys that only such a one uses."""
        measurer = arguments.get("measurer")
        yield from metric_objections(measurer)
        if measurer is None or hasattr(getattr(measurer, "component", None), "gather_measure"):
            for key in ("target", "class_axis", "logits"):
                if arguments.get(key) is not None:
                    yield Objection(key, f"`{key}` is for a measurer from torchmetrics", "remove it")
