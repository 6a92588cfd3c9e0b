"""Checking the configuration of a torchmetrics metric that is used as the measurer.

Only torchmetrics' own classes are checked, so the class and argument names here are that library's. They can
only reject an experiment file, and never affect a score.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from concern.config.forwarding import is_torchmetrics
from concern.config.markers import Objection
from concern.config.plan import Call

NEEDED_BY_TASK = {"multiclass": "num_classes", "multilabel": "num_labels"}
# If the first parameter of a metric's `update` has one of these names, the metric does not compare a
# prediction with a target, unless the second parameter is a target.
NO_PREDICTION = ("value", "imgs", "images", "img", "x")


def metric_objections(plan: Any) -> Iterator[Objection]:
    """Yield the config errors of a torchmetrics metric, and of any metrics nested inside it.

    `plan` is a planned constructor call, or a dict or a sequence of them. Any other value yields nothing.
    """
    if isinstance(plan, dict | list | tuple):
        for inner_plan in plan.values() if isinstance(plan, dict) else plan:
            yield from metric_objections(inner_plan)
    if not (isinstance(plan, Call) and is_torchmetrics(plan.component)):
        return
    metric: Any = plan.component
    name, arguments = metric.__name__, plan.arguments
    needed_key = NEEDED_BY_TASK.get(arguments.get("task", ""))
    if (
        needed_key
        and needed_key in inspect.signature(metric).parameters
        and arguments.get(needed_key) is None
    ):
        yield Objection(
            plan, f"{name} needs `{needed_key}` for the task `{arguments['task']}`", f"add `{needed_key}`"
        )
    if name.endswith(("PrecisionRecallCurve", "ROC")) and not name.endswith("AUROC"):
        yield Objection(plan, f"{name} gives a curve, not a score", "use AUROC or AveragePrecision")
    inputs = list(inspect.signature(metric.update).parameters)[1:]
    if inputs[0] in NO_PREDICTION and inputs[1:2] not in (["y"], ["target"]):
        problem = f"{name} is updated with ({', '.join(inputs)}), not with an output and a target"
        yield Objection(plan, problem, "call it from a measurer of your own")
    if name == "MetricCollection" and plan.ready_made is None:
        yield from collection_objections(plan)
    yield from metric_objections([*arguments.values(), *plan.positional])


def collection_objections(plan: Call) -> Iterator[Objection]:
    """Yield a config error if a MetricCollection is empty, or if two of its metrics would have one name."""
    members = plan.arguments["metrics"] if "metrics" in plan.arguments else plan.positional[0]
    if not members:
        yield Objection(plan, "the collection is empty", "list a metric under `metrics`")
    if isinstance(members, list):
        earlier_kinds = set()
        for member in members:
            kind = (member.component, member.arguments.get("task"))
            if kind in earlier_kinds and member.component.__name__ != "MetricCollection":
                problem = f"the list has {member.component.__name__} twice, so both would have one name"
                yield Objection(member, problem, "write `metrics` as a mapping from names to metrics")
            earlier_kinds.add(kind)
