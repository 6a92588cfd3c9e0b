"""Taking one batch through the model, the representer, the measurer and the visualizer.

The representer decodes the model's prediction, the measurer scores the decoded output, and the visualizer
draws it.
"""

from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from concern.imaging.pictures import render_pictures
from concern.seeding import seed_globals
from concern.tensors import to_device
from data.loading.feeds import Batch
from experiment.evaluation.measurers import is_metric
from experiment.evaluation.metric_inputs import MetricInputs
from experiment.evaluation.metric_pass import MetricPass
from experiment.evaluation.outputs import BatchResult
from experiment.evaluation.raw_results import RawResults
from experiment.model.db_calls import output_call
from experiment.model.dry_passes import DryPasses, call_checking_pairs
from experiment.model.forward import LossCount, autocast, count_of, read_loss
from structure.batch_counts import Sum
from structure.broadcasts import BroadcastTrace, is_traceable
from structure.joined import Joined
from structure.structure import Structure


class BatchScorer:
    """Scores single batches in this process.

    Args:
        reports_loss: Whether the model's loss is computed too.
        flags: The command-line flags, for representers and measurers written for DB (the DBNet authors'
            project).
    """

    def __init__(
        self,
        structure: Structure,
        *,
        reports_loss: bool,
        seed: int,
        precision: str,
        flags: dict[str, Any],
        device: torch.device,
    ) -> None:
        """Prepare to score batches with the representer (decoder) and the measurer of `structure`.

        With `reports_loss`, the model's loss is computed too. `flags` are the command-line flags.
        """
        self.structure = structure
        self.reports_loss = reports_loss
        self.seed = seed
        self.precision = precision
        self.device = device
        representer = structure.representer
        measurer: Any = structure.measurer
        self.represent = output_call(representer.represent, representer, flags) if representer else None
        self.run_model = getattr(representer, "run_model", None)
        self.validate_measure = None
        if measurer is not None and not is_metric(measurer):
            self.validate_measure = output_call(measurer.validate_measure, representer, flags)
        self.metric_inputs = MetricInputs(structure)
        self.raw_results = RawResults(measurer, hasattr(structure.visualizer, "visualize"))

    def measurer_for_pass(self, device: torch.device, is_main: bool) -> Any:
        """Return the object that scores one pass over a loader, or None if the experiment has no measurer.

        A torchmetrics metric is wrapped in a new MetricPass. Any other measurer is returned as it is.
        `is_main` is true on rank 0, which updates the metric for all ranks.
        """
        measurer = self.structure.measurer
        return MetricPass(measurer, self.metric_inputs, device, is_main) if is_metric(measurer) else measurer

    def score(
        self,
        model: nn.Module,
        measurer: Any,
        fetched: Batch,
        index: int,
        *,
        pictures: int | None,
        files: bool,
        count: LossCount | Sum | None = None,
        checks_pairs: bool = False,
    ) -> BatchResult:
        """Run the model on one validation batch, and return its losses and the measurer's result for it.

        Args:
            measurer: What `measurer_for_pass` returned.
            fetched: The batch as the loader supplied it, not yet on the device.
            index: The batch's index in the pass, which seeds the model's random numbers.
            pictures: How many of the visualizer's pictures are wanted at most, or None for all.
            files: Whether to include the representer's result files.
            count: Returns the number of items that the batch's loss is a mean over.
            checks_pairs: Whether to raise an InputError if the loss or the measurer broadcasts the outputs
                against the targets.
        """
        representer: Any = self.structure.representer
        visualizer: Any = self.structure.visualizer
        batch = to_device(fetched.content, self.device)
        result = BatchResult(fetched.samples)
        self.observe_labels(model, batch)
        if self.reports_loss:
            result.loss_count = count_of(fetched, count)
            if result.loss_count:  # A mean over nothing would be NaN.
                compute_loss = partial(self.forward, model, index=index, training=True)
                if checks_pairs and is_traceable(model):
                    compute_loss = partial(call_checking_pairs, compute_loss, model=model)
                result.losses = read_loss(compute_loss(batch))[1]
        draw = pictures != 0
        writes_files = files and hasattr(representer, "result_files")
        needs_all = measurer is not None or writes_files
        if not (needs_all or draw or (representer and not self.run_model)):
            return result
        started = perf_counter()
        pred = self.predict(model, batch, index, limit=None if needs_all else pictures)
        output = self.output_of(batch, pred)
        result.seconds = perf_counter() - started
        # torchmetrics compares the shapes itself.
        trace = BroadcastTrace((batch, output)) if checks_pairs and self.validate_measure else None
        with trace or nullcontext():
            result.raw, interested = self.measure(model, measurer, batch, pred, output)
        if trace:
            trace.require_paired(result.raw, f"{type(measurer).__name__}.validate_measure")
        if draw:
            result.pictures = render_pictures(visualizer.visualize(batch, output, interested))
        if writes_files:
            result.files = list(representer.result_files(batch, output))
        return result

    def require_independent(self, passes: DryPasses) -> None:
        """Raise an InputError if scoring a batch would make the model communicate with other processes."""
        if self.reports_loss:
            passes.require_independent(training=True)
        if (self.structure.measurer is not None or self.structure.representer) and not self.run_model:
            passes.require_independent(training=False)

    def observe_labels(self, model: nn.Module, batch: Any) -> None:
        """Let the model find out how its loss uses the labels, such as whether it shifts them.

        Scoring needs this to weight the losses, and to align outputs with targets for torchmetrics. It
        applies only to a `Joined` model, the builder's wrapper around a plain module. The finding is cached,
        so only the first batch costs extra forward passes.
        """
        if not isinstance(model, Joined):
            return
        with autocast(self.device, self.precision):
            if self.reports_loss:
                model.prepare_count(batch)
            if is_metric(self.structure.measurer):
                self.metric_inputs.pairing(model, batch)

    def forward(self, model: nn.Module, batch: Any, index: int, training: bool) -> Any:
        """Call the model on a batch under autocast, after seeding the generators from the batch's index."""
        seed_globals(self.seed, "validation", "forward", index, device=self.device)
        with autocast(self.device, self.precision):
            return model(batch, training=training)

    def predict(self, model: nn.Module, batch: Any, index: int, limit: int | None = None) -> Any:
        """Return the prediction for a batch: the model's, or what the representer's `run_model` makes of it.

        `limit` tells `run_model` that only so many samples are needed.
        """
        if not self.run_model:
            return self.forward(model, batch, index, training=False)
        seed_globals(self.seed, "validation", "forward", index, device=self.device)
        with autocast(self.device, self.precision):
            return self.run_model(model, batch, seed=self.seed, limit=limit)

    def output_of(self, batch: Any, pred: Any) -> Any:
        """Return the prediction as the representer decodes it, or unchanged if there is no representer."""
        return self.represent(batch, pred) if self.represent else pred

    def measure(self, model: nn.Module, measurer: Any, batch: Any, pred: Any, output: Any) -> tuple[Any, Any]:
        """Run the measurer on one batch, and return `(raw result, value for the visualizer)`.

        The raw results of all batches are later combined into scores; without a measurer the raw result is
        None. The second item becomes the visualizer's argument `interested`. It is `pred`, unless the
        measurer supplies another value.

        Args:
            pred: What the model returned.
            output: `pred` as the representer decoded it.
        """
        if isinstance(measurer, MetricPass):
            return measurer.measure(self.metric_inputs.output_and_target(model, batch, pred, output)), pred
        if self.validate_measure:
            return self.raw_results.split(self.validate_measure(batch, output), pred)
        return None, pred
