"""A torchmetrics metric or collection as the measurer.

torchmetrics' own syncing is switched off. The main process holds the only running state, and takes in the
batches in their order, so the number of processes changes no score.
"""

import copy
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from concern.config.forwarding import is_torchmetrics
from concern.errors import InputError
from concern.tables import score_table
from experiment.evaluation.metric_inputs import fitted, output_and_target
from experiment.evaluation.values import as_floats
from experiment.run.console import FILE_ONLY
from experiment.run.directions import Mode
from experiment.run.scores import Scores
from structure.keywords import Keywords

log = logging.getLogger("labrig")

MOST_LOGGED_CELLS = 2500  # of the tables that each validation writes to output.log


class MetricPass:
    """Measures one loader once. It works on copies, so no state reaches another pass or the user's object."""

    def __init__(self, given: Any, model: nn.Module, device: torch.device, is_main: bool) -> None:
        self.given, self.model, self.is_main = given, model, is_main
        # Each is updated by itself: a collection would join those whose states agree after the first batch.
        self.metrics = {name: fresh_copy(metric, device) for name, metric in members_of(given).items()}
        self.modes: dict[str, Mode] = {}
        self.tables: Scores = {}

    def validate_measure(self, batch: Any, output: Any) -> dict[str, Any] | None:
        """The main process takes in its batch at once. Another returns what `take_in` needs."""
        output, target = output_and_target(self.model, batch, output)
        raw: dict[str, Any] = {"sums": {}}
        for name, metric in self.metrics.items():
            if self.is_main:
                self.update(metric, output, target)
            elif is_a_sum(metric):  # far less to send than a language model's logits
                metric.reset()
                self.update(metric, output, target)
                raw["sums"][name] = metric.metric_state
            else:
                raw["inputs"] = (output, target)
        return None if self.is_main else raw

    def take_in(self, raw: dict[str, Any] | None) -> None:
        if raw is None:
            return
        for name, metric in self.metrics.items():
            if name in raw["sums"]:
                metric.merge_state(raw["sums"][name])
            else:
                self.update(metric, *raw["inputs"])

    def update(self, metric: Any, output: Any, target: Any) -> None:
        try:
            metric.update(*fitted(metric, output, target, isinstance(self.model, Keywords)))
        except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
            if not is_torchmetrics(type(metric)) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise InputError(
                f"{type(metric).__name__} cannot score the output ({outline(output)}) against the target "
                f"({outline(target)}): {error}\n"
                "Change its arguments, or add a `representer` that changes the output."
            ) from None

    def gather_measure(self, raws: list[Any], logger: logging.Logger) -> dict[str, float]:
        scores: dict[str, float] = {}
        for name, value, metric in self.results():
            is_higher_better = getattr(metric, "higher_is_better", None)
            if isinstance(value, Tensor) and value.ndim >= 2:
                self.tables |= rows_of(name, value)
                if not type(metric).__name__.endswith("ConfusionMatrix"):
                    continue
                counts = value.cpu().double()  # Apple's GPUs have no float64
                diagonal = counts.diagonal(dim1=-2, dim2=-1).sum() / counts.sum()
                name, value, is_higher_better = f"{name}_diagonal", diagonal, True
            floats = as_floats({name: value})
            if clashing := floats.keys() & scores.keys():
                raise InputError(f"two of the metrics give a `{min(clashing)}`; name them apart in a mapping")
            scores |= floats
            if is_higher_better is not None:
                self.modes |= dict.fromkeys(floats, "max" if is_higher_better else "min")
        if not scores:
            raise InputError(
                "the measurer gives only tables; add a metric with a score, in a MetricCollection"
            )
        if 0 < sum(map(len, self.tables.values())) <= MOST_LOGGED_CELLS:
            logger.info(f"in detail:\n{score_table(self.tables)}", extra=FILE_ONLY)
        return scores

    def results(self) -> Iterator[tuple[str, Any, Any]]:
        """Each with its name and metric. As in torchmetrics, a dict's keys stand alone unless they clash."""
        results = {name: metric.compute() for name, metric in self.metrics.items()}
        uses = Counter(
            key for name, one in results.items() for key in (one if isinstance(one, dict) else [name])
        )
        prefix, postfix = ((vars(self.given).get(key) or "") for key in ("prefix", "postfix"))
        for name, result in results.items():
            if not isinstance(result, dict):
                named = {name: result}
            elif any(uses[key] > 1 for key in result):
                named = {f"{name}_{key}": value for key, value in result.items()}
            else:
                named = result
            if is_classwise(self.metrics[name]):  # or `best` would follow the first class by default
                named = {f"{name}_mean": torch.stack(list(result.values())).cpu().double().nanmean()} | named
            yield from (
                (f"{prefix}{key}{postfix}", value, self.metrics[name]) for key, value in named.items()
            )

    def breakdown(self, raws: list[Any]) -> Scores:
        return self.tables


def members_of(given: Any) -> dict[str, Any]:
    """The metrics by name. One that has only its class's name gets a short form of it."""
    if not isinstance(given, nn.ModuleDict):
        return {short_name(given): given}
    collection: Any = given
    members = dict(collection.items(keep_base=True))
    short = {key: short_name(one) if key == type(one).__name__ else key for key, one in members.items()}
    if len(set(short.values())) < len(short):
        return members
    return {short[key]: metric for key, metric in members.items()}


def is_classwise(metric: Any) -> bool:
    return any(base.__name__ == "ClasswiseWrapper" for base in type(metric).__mro__)


def short_name(metric: Any) -> str:
    """`MulticlassF1Score` is `f1_score`."""
    metric = metric.metric if is_classwise(metric) else metric
    name = re.sub(r"^_?(Binary|Multiclass|Multilabel)?(?=[A-Z])", "", type(metric).__name__)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def fresh_copy(metric: Any, device: torch.device) -> Any:
    fresh = copy.deepcopy(metric)
    fresh.reset()
    for part in fresh.modules():
        if hasattr(part, "distributed_available_fn"):
            part.distributed_available_fn = lambda: False
    return fresh.to(device)


def is_a_sum(metric: Any) -> bool:
    """Whether the state after several batches is the sum of the states that each gives alone."""
    # torchmetrics has no public way to ask this. Without these attributes, the inputs are sent instead.
    reductions, defaults = getattr(metric, "_reductions", None), getattr(metric, "_defaults", None)
    if not (reductions and defaults) or metric.full_state_update is not False or metric.dist_sync_on_step:
        return False
    if list(metric.children()) or not is_torchmetrics(type(metric)):
        return False
    return all(getattr(one, "__name__", None) == "dim_zero_sum" for one in reductions.values()) and all(
        isinstance(one, Tensor) and not one.any() for one in defaults.values()
    )


def rows_of(name: str, table: Tensor) -> Scores:
    """For a confusion matrix, a row for each true class and a column for each predicted one."""
    if table.ndim == 1:
        return {name: {str(column): float(value) for column, value in enumerate(table.tolist())}}
    return {
        key: row for index, part in enumerate(table) for key, row in rows_of(f"{name}_{index}", part).items()
    }


def outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return type(value).__name__
