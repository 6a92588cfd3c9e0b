"""What the updates report: their values for the log, or why they were skipped."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from concern.errors import RunError
from concern.meters import RunningMeans
from concern.tensors import map_tensors
from experiment.distributed.group import Group
from experiment.training.device_step import StepOutput

log = logging.getLogger("labrig")

NAMED_SAMPLES = 32
MOST_UNREAD = 1000


class Diverged(RunError):
    """Too many updates in a row were not finite."""


class Update(NamedTuple):
    step: int
    optimizer: str
    samples: Sequence[Sequence[int]]  # of each batch
    weights: list[float]
    output: StepOutput


class StepMetrics:
    """The means of the updates' values since the last logging step.

    Reading a number makes the host wait for a GPU. So there the updates are queued, and read together.
    """

    def __init__(self, non_finite_limit: int | None, device: torch.device, group: Group) -> None:
        self.non_finite_limit = non_finite_limit
        self.reads_at_once = device.type == "cpu"
        self.group = group
        self.unread: list[Update] = []
        self.means = RunningMeans()
        self.skipped = 0
        self.streaks: dict[str, int] = {}  # skipped updates in a row, for each optimizer

    def add(self, update: Update) -> None:
        if self.reads_at_once:
            self.read(update)
            return
        # The model may go on writing to a tensor that it gave as a metric.
        output = update.output._replace(values=map_tensors(update.output.values, Tensor.clone))
        self.unread.append(update._replace(output=output))
        if len(self.unread) >= MOST_UNREAD or output.skipped is True:
            self.read_queue()

    def read_queue(self) -> None:
        updates, self.unread = self.unread, []
        outputs = as_numbers([update.output for update in updates])
        for update, output in zip(updates, outputs, strict=True):
            self.read(update._replace(output=output))

    def read(self, update: Update) -> None:
        output = update.output
        if output.skipped:
            self.report_skip(update)
            return
        self.streaks[update.optimizer] = 0
        prefix = f"{update.optimizer}/" if update.optimizer else ""
        for weight, values in zip(update.weights, output.values, strict=True):
            if weight:  # 0 in a process that got no sample of a short batch
                for name, value in values.items():
                    self.means.add(prefix + name, float(value), weight)
        if output.grad_norm is not None:
            self.means.add(f"{prefix}grad_norm", float(output.grad_norm))

    def report_skip(self, update: Update) -> None:
        own = [
            (samples, {name: float(value) for name, value in values.items()})
            for samples, values in zip(update.samples, update.output.values, strict=True)
        ]
        batches = [batch for process in self.group.all_gather(own) for batch in process]
        failed = [(samples, values) for samples, values in batches if not math.isfinite(values["loss"])]
        if not failed and update.output.loss_scale > 1:
            return  # the GradScaler is still finding its scale
        cause = describe_cause("loss", failed) if failed else describe_cause("gradient", batches)
        if self.group.is_main:
            log.warning(f"step {update.step}: update skipped: {cause}")
        self.skipped += 1
        streak = self.streaks[update.optimizer] = self.streaks.get(update.optimizer, 0) + 1
        if self.non_finite_limit and streak >= self.non_finite_limit:
            raise Diverged(
                f"{streak} updates in a row were not finite, the last at step {update.step}: {cause}. "
                "Lower the learning rate, set `train.clip_norm`, or look at those samples."
            )

    def take_means(self) -> dict[str, float]:
        """The means over all processes since the last call. Only the main process gets them."""
        self.read_queue()
        for state in self.group.gather(self.means.state_dict())[1:]:
            self.means.merge(state)
        means = self.means.take()
        return means if self.group.is_main else {}

    def state_dict(self) -> dict[str, Any]:
        """`tally` is the stored name of the means that are not logged yet."""
        self.read_queue()
        return {"tally": self.means.state_dict(), "streaks": self.streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means.load_state_dict(state["tally"])
        self.streaks = state["streaks"]


def describe_cause(what: str, batches: list[tuple[Sequence[int], dict[str, float]]]) -> str:
    terms = ", ".join(f"{name} {value:.4g}" for name, value in batches[0][1].items())
    samples = [str(sample) for batch, _ in batches for sample in batch]
    if len(samples) > NAMED_SAMPLES:
        samples[NAMED_SAMPLES:] = ["…"]
    return f"the {what} is not finite ({terms}) on samples {', '.join(samples)}"


def as_numbers(nested: Any) -> Any:
    """The same structure with a number for each scalar tensor. It takes one copy from the device a dtype."""
    groups: dict[tuple[Any, ...], list[Tensor]] = {}

    def collect(tensor: Tensor) -> Tensor:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        return tensor

    map_tensors(nested, collect)
    numbers = {kind: iter(torch.stack(tensors).tolist()) for kind, tensors in groups.items()}
    return map_tensors(nested, lambda tensor: next(numbers[tensor.dtype, tensor.device]))
