"""The host's side of an optimizer update: it prepares the DeviceStep's inputs and records its outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from concern.meters import PhaseTimer
from data.loading.feeds import Batch
from experiment.model.forward import LossCount, count_of
from experiment.training.device_inputs import DeviceInputs
from experiment.training.device_step import Step
from experiment.training.metrics import StepMetrics, Update
from structure.batch_counts import Sum


class Updater:
    """Runs the optimizer updates of a step, weighting each batch's loss by its fraction of the step.

    Args:
        may_be_thinned: Whether collating may leave samples out, so that the processes must count the rest.
    """

    def __init__(
        self,
        device_step: Step,
        metrics: StepMetrics,
        inputs: DeviceInputs,
        timer: PhaseTimer,
        may_be_thinned: bool,
    ) -> None:
        self.device_step = device_step
        self.metrics = metrics
        self.inputs = inputs
        self.device = inputs.device
        self.timer = timer
        self.may_be_thinned = may_be_thinned
        self.total = 0  # the number of the step's samples in all processes
        self.batches: list[Batch] = []  # of the current step
        self.weights: list[float] = []  # each batch's fraction of the step's samples in all processes

    def begin_step(self, batches: list[Batch]) -> list[Any]:
        """Remember a step's batches, and return their contents on the device, as the model takes them."""
        if self.may_be_thinned:
            local_total = sum([len(batch.samples) for batch in batches])
            self.total = sum(row[0] for row in self.metrics.group.all_gather_numbers([local_total]))
        else:
            self.total = sum([batch.total for batch in batches])
        self.weights = [len(batch.samples) / (self.total or 1) for batch in batches]
        inputs = self.inputs.prepare([batch.content for batch in batches])
        self.batches = batches
        if self.inputs.processes:  # Device processes may change what `loss_count` counts.
            pairs = zip(batches, inputs, strict=True)
            self.batches = [batch._replace(content=content) for batch, content in pairs]
        return inputs

    @property
    def first_batch(self) -> Batch:
        """The step's first batch that has samples, or else its first placeholder."""
        return next((batch for batch in self.batches if batch.samples), self.batches[0])

    def local_weight(self) -> float:
        """Return this process's fraction of the step's samples."""
        if not self.total:
            return 1 / self.metrics.group.size
        return sum(len(batch.samples) for batch in self.batches) / self.total

    def weights_by(self, count: LossCount) -> list[float]:
        """Return the weight of each batch's loss: its fraction of the step's items in all processes.

        `count` returns the number of items, such as tokens, in a batch. If there are no items at all, the
        batches are weighted by their samples.
        """
        counts = [count_of(batch, count) for batch in self.batches]
        total = sum(row[0] for row in self.metrics.group.all_gather_numbers([sum(counts)], torch.float64))
        return [items / total for items in counts] if total else self.weights

    def update(
        self,
        name: str,
        optimizer: Optimizer,
        compute_loss: Callable[[Any], Any],
        inputs: list[Any],
        step: int,
        count: LossCount | Sum | None,
    ) -> None:
        """Take one optimizer update on the step's batches, and record its losses and metrics for the log.

        Args:
            name: The prefix for the logged values, which may be empty.
            inputs: The contents of the step's batches, on the device.
            step: The number of this step, for messages.
            count: Returns the number of items, such as tokens, by which a batch's loss is weighted. With
                None, batches are weighted by their samples. With a Sum, their losses are added up.
        """
        weights = self.weights
        if callable(count) and (len(weights) > 1 or self.metrics.group.size > 1):
            weights = self.weights_by(count)
        if isinstance(count, Sum):
            output = self.device_step(
                optimizer, compute_loss, inputs, [float(weight > 0) for weight in weights]
            )
            output = output._replace(values=list(map(count.scaled_to_whole, output.values, weights)))
        else:
            output = self.device_step(optimizer, compute_loss, inputs, weights)
        samples = [batch.samples for batch in self.batches]
        self.metrics.add(Update(step, name, samples, weights, output))
        self.timer.lap("update")

    def state_dict(self) -> dict[str, Any]:
        scaler = self.device_step.scaler
        return {"scaler": scaler.state_dict() if scaler else {}, **self.metrics.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.device_step.scaler and state["scaler"]:
            self.device_step.scaler.load_state_dict(state["scaler"])
        self.metrics.load_state_dict(state)
