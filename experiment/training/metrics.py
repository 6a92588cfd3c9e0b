"""Collecting the losses and metrics of optimizer updates for the log, and reporting skipped updates."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from concern.errors import RunError
from concern.meters import RunningMeans
from concern.tensors import map_tensors
from experiment.distributed.group import Group
from experiment.run.logger import RunLogger
from experiment.run.progress import Progress
from experiment.training.device_step import StepOutput
from experiment.training.stopping import Stopped
from experiment.training.trail import Trail

log = logging.getLogger("labrig")

MAX_LISTED_SAMPLES = 32  # The message about a skipped update lists no more samples than this.
MAX_QUEUED_UPDATES = 1000  # When this many updates are queued, they are read even without a logging step.

DIVERGED_ADVICE = "Lower the learning rate, set `train.clip_norm`, or look at those samples."
NEVER_FINITE_ADVICE = (
    "No update was made, so the learning rate is not the cause. Look for NaN in those samples. Leave out a "
    "missing target before computing with it, as in `output[mask] - target[mask]`, since masking the result "
    "leaves NaN in the gradient."
)


class Diverged(RunError):
    """Too many updates in a row were skipped because the loss or the gradient was not finite."""


class Update(NamedTuple):
    """The record of one optimizer update.

    Args:
        optimizer: The optimizer's name, which prefixes the update's values in the log. It may be empty.
        samples: The indices of the samples in each of the update's batches.
        weights: The weight of each batch in the logged means.
    """

    step: int
    optimizer: str
    samples: Sequence[Sequence[int]]
    weights: list[float]
    output: StepOutput


class StepMetrics:
    """The means of the updates' values since the last logging step.

    Reading a value from a GPU forces a sync. So on a GPU the updates are queued, and read together later.
    """

    def __init__(
        self,
        non_finite_limit: int | None,
        device: torch.device,
        group: Group,
        after_skip: Callable[[], None] = lambda: None,
    ) -> None:
        """Start with no values. The run fails after `non_finite_limit` non-finite updates in a row.

        `after_skip` is called when a skipped update has been reported.
        """
        self.after_skip = after_skip
        self.non_finite_limit = non_finite_limit
        self.reads_at_once = device.type == "cpu"
        self.group = group
        self.unread: list[Update] = []
        self.unread_epochs: list[int] = []
        self.means = RunningMeans()
        self.trail = Trail()
        self.progress = Progress()  # Inside `logging_trail`, this is the run's progress.
        self.skipped = 0
        self.streaks: dict[str, int] = {}  # This counts each optimizer's skipped updates in a row.

    def add(self, update: Update) -> None:
        """Record an optimizer update's loss and metrics.

        When training on a CPU, they are read immediately. On a GPU the update is queued, to avoid a sync.
        """
        if self.reads_at_once:
            self.read(update, self.progress.epoch)
            return
        # The model may go on writing to a tensor that it gave as a metric.
        output = update.output._replace(values=map_tensors(update.output.values, Tensor.clone))
        self.unread.append(update._replace(output=output))
        self.unread_epochs.append(self.progress.epoch)
        # `skipped` is a bool only if the host has synced already, so reporting the skip now costs nothing.
        if len(self.unread) >= MAX_QUEUED_UPDATES or output.skipped is True:
            self.read_queue()

    def read_queue(self) -> None:
        """Copy the values of all queued updates from the device together, and read each update."""
        updates, self.unread = self.unread, []
        epochs, self.unread_epochs = self.unread_epochs, []
        outputs = as_numbers([update.output for update in updates])
        for update, output, epoch in zip(updates, outputs, epochs, strict=True):
            self.read(update._replace(output=output), epoch)

    def read(self, update: Update, epoch: int) -> None:
        """Add an update's loss, metrics and gradient norm to the means, or report that it was skipped."""
        output = update.output
        if output.skipped:
            self.report_skip(update)
            return
        self.streaks[update.optimizer] = 0
        prefix = f"{update.optimizer}/" if update.optimizer else ""
        weighted_values = []
        for weight, values in zip(update.weights, output.values, strict=True):
            if weight:  # It is 0 in a process that got no sample of a short batch.
                for name, value in values.items():
                    weighted_values.append((prefix + name, float(value), weight))
        if output.grad_norm is not None:
            weighted_values.append((f"{prefix}grad_norm", float(output.grad_norm), 1))
        for name, value, weight in weighted_values:
            self.means.add(name, value, weight)
        self.trail.add(update.step, epoch, weighted_values)

    def report_skip(self, update: Update) -> None:
        """Warn that an update was skipped for NaN or infinity, and raise Diverged after too many in a row.

        Every process must call this, since any process's batch may be the cause.
        """
        local_batches = [
            (samples, {name: float(value) for name, value in values.items()})
            for samples, values in zip(update.samples, update.output.values, strict=True)
        ]
        batches = [batch for process in self.group.all_gather(local_batches) for batch in process]
        failed_batches = [
            (samples, values) for samples, values in batches if not math.isfinite(values["loss"])
        ]
        if not failed_batches and update.output.loss_scale > 1:
            return  # An fp16 overflow is expected while the GradScaler is still lowering its scale.
        if failed_batches:
            cause = describe_cause("loss", failed_batches)
        else:
            cause = describe_cause("gradient", batches)
        if self.group.is_main:
            log.warning(f"step {update.step}: update skipped: {cause}")
        self.after_skip()
        self.skipped += 1
        streak = self.streaks[update.optimizer] = self.streaks.get(update.optimizer, 0) + 1
        if self.non_finite_limit and streak >= self.non_finite_limit:
            advice = NEVER_FINITE_ADVICE if streak == update.step else DIVERGED_ADVICE
            raise Diverged(
                f"{streak} updates in a row were not finite, the last at step {update.step}: {cause}. "
                + advice
            )

    @contextmanager
    def logging_trail(self, logger: RunLogger) -> Iterator[None]:
        """If training fails inside the block, log the values of the steps that led up to the failure.

        Of several processes, only one may have failed, unless the run has diverged. Nothing is logged then.
        """
        self.progress = logger.progress
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            has_diverged = isinstance(error, Diverged)
            if has_diverged or self.group.size == 1:
                with suppress(Exception):  # The device or the disk may have failed, which `error` reports.
                    self.read_queue()
                with suppress(OSError):
                    self.trail.log(logger, self.group, has_diverged)
            raise

    def take_means(self) -> dict[str, float]:
        """Return the means over all processes since the last call, and reset them.

        Every process must call this. Only the main process gets the means; the rest get an empty dict.
        """
        self.read_queue()
        for state in self.group.gather(self.means.state_dict())[1:]:
            self.means.merge(state)
        means = self.means.take()
        return means if self.group.is_main else {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the running means (`tally`) and the counts of consecutive skips (`streaks`)."""
        self.read_queue()
        return {"tally": self.means.state_dict(), "streaks": self.streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means.load_state_dict(state["tally"])
        self.streaks = state["streaks"]


def describe_cause(quantity: str, batches: list[tuple[Sequence[int], dict[str, float]]]) -> str:
    """Return a message that `quantity`, the loss or the gradient, is not finite on these batches.

    Each batch is given as its samples' indices and its loss terms. The message lists the samples of all the
    batches, but only the first batch's terms.
    """
    terms = ", ".join(f"{name} {value:.4g}" for name, value in batches[0][1].items())
    samples = [str(sample) for batch, _ in batches for sample in batch]
    if len(samples) > MAX_LISTED_SAMPLES:
        samples[MAX_LISTED_SAMPLES:] = ["…"]
    return f"the {quantity} is not finite ({terms}) on samples {', '.join(samples)}"


def as_numbers(nested: Any) -> Any:
    """Return a copy of a nested value in which each scalar tensor is replaced by a Python number.

    The tensors of each dtype are stacked and copied from the device together, which avoids a GPU sync for
    each tensor.
    """
    groups: dict[tuple[Any, ...], list[Tensor]] = {}

    def collect(tensor: Tensor) -> Tensor:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        return tensor

    map_tensors(nested, collect)
    numbers = {kind: iter(torch.stack(tensors).tolist()) for kind, tensors in groups.items()}
    return map_tensors(nested, lambda tensor: next(numbers[tensor.dtype, tensor.device]))
