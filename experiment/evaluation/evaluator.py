"""Scoring a model. Validation, the final test and `labrig eval` all come through here."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from concern.errors import InputError
from concern.file_names import UniqueNames, safe_name
from concern.imaging.pictures import PictureFolder
from data.loading.feeds import Batch, Feed
from experiment.distributed.parallelism import Parallelism
from experiment.evaluation.batch_scorer import BatchScorer
from experiment.evaluation.losses import LoaderLosses
from experiment.evaluation.metric_pass import MetricPass
from experiment.evaluation.outputs import (
    BatchResult,
    Outputs,
    prepare_worst_folder,
    worst_samples,
    write_results,
)
from experiment.evaluation.settings import ValidationSettings
from experiment.evaluation.values import as_floats
from experiment.model.dry_passes import DryPasses
from experiment.model.forward import LossCount, evaluating
from experiment.model.weighting import Finding, LossWeighting
from experiment.run.console import progress_bar
from experiment.run.directions import Mode
from experiment.run.scores import Scores
from structure.batch_counts import Sum
from structure.structure import Structure

log = logging.getLogger("labrig")


class LoaderPass:
    """What the main process collects during one pass over a loader. It writes the files as they come.

    Args:
        name: The loader's name.
        subfolder: The folder for this loader's files, inside each folder of `outputs`.
        measurer: The user's measurer, a MetricPass, or None.
    """

    def __init__(self, name: str, subfolder: str, measurer: Any, outputs: Outputs) -> None:
        """Start collecting the results of one validation pass over the loader called `name`.

        Its files go into `subfolder`, inside each folder of `outputs`.
        """
        self.name = name
        self.subfolder = subfolder
        self.measurer = measurer
        self.outputs = outputs
        self.raws: list[Any] = []
        self.samples: list[list[int] | range] = []  # of each batch
        self.losses = LoaderLosses()
        self.pictures = PictureFolder((outputs.pictures or Path()) / subfolder, outputs.max_pictures)
        self.file_names = UniqueNames()

    def add(self, result: BatchResult) -> None:
        """Accumulate the result of the next batch, from whichever process scored it, and write its files."""
        is_metric = isinstance(self.measurer, MetricPass)
        if is_metric:
            self.measurer.receive(result.raw)
        self.raws.append(None if is_metric else result.raw)
        self.samples.append(result.samples)
        self.losses.add(result)
        self.pictures.add_rendered(result.pictures)
        if self.outputs.results and result.files:
            write_results(result.files, self.outputs.results / self.subfolder, self.file_names)
        self.outputs.count_time(self.name, result)

    def scores(self, count: LossCount | Sum | None) -> dict[str, float]:
        """Return the measurer's scores for the whole loader, and then the loss and its terms.

        `count` says how the batches' losses are weighted.
        """
        metrics = {} if self.measurer is None else as_floats(self.measurer.gather_measure(self.raws, log))
        losses = self.losses.take(count)
        if not (metrics or losses):
            raise InputError(
                "a validation loader has no loss to report: `loss_count` is 0 for all its batches"
            )
        return metrics | {name: value for name, value in losses.items() if name not in metrics}

    def breakdown(self) -> Scores:
        """Return the measurer's table of further scores, such as those of each class, by row."""
        return {row: as_floats(values) for row, values in self.measurer.breakdown(self.raws).items()}


class Evaluator:
    """Scores a model on the loaders of a `validation` or `evaluation` section. It must be closed.

    Args:
        flags: The command-line flags, for representers and measurers written for DB (the DBNet authors'
            project).
        max_batches: The maximum number of batches from each loader, for a debug run.
        training_feed: During training, the source of the training batches, which is paused for a validation.

    Attributes:
        metric_modes: Whether "max" or "min" is better for each score so far, as torchmetrics declares it.
        metric_extremes: "max" or "min" for each score so far that stands for an extreme of all validations.
        max_scored_batches: A dry run sets this, to score only the first few batches of each loader.
    """

    def __init__(
        self,
        structure: Structure,
        settings: ValidationSettings,
        *,
        seed: int,
        precision: str,
        flags: dict[str, Any],
        max_batches: int | None,
        device: torch.device,
        parallelism: Parallelism,
        training_feed: Feed | None = None,
    ) -> None:
        """Build a feed (source of batches) for each validation loader in `settings`, and the batch scorer.

        `max_batches` limits each loader in a debug run. `training_feed` is paused during a validation.
        """
        self.structure = structure
        self.settings = settings
        self.device = device
        self.group = parallelism.group
        self.run_alone = parallelism.run_alone
        self.max_scored_batches: int | None = None
        self.metric_modes: dict[str, Mode] = {}
        self.metric_extremes: dict[str, Mode] = {}
        self.weightings: dict[str, LossWeighting] = {}  # of each loader that has been scored
        reports_loss = structure.measurer is None or settings.loss
        self.scorer = BatchScorer(
            structure, reports_loss=reports_loss, seed=seed, precision=precision, flags=flags, device=device
        )
        self.feeds = {
            name: loader.feed(
                seed,
                training=False,
                pin=device.type == "cuda",
                max_batches=max_batches,
                peers=self.group,
                training_feed=training_feed,
            )
            for name, loader in settings.data_loaders.items()
        }

    def evaluate(
        self, model: nn.Module, outputs: Outputs, check_stop: Callable[[], None] = lambda: None
    ) -> Scores:
        """Score every loader. `check_stop` is called before each batch, and may raise to end the pass."""
        with evaluating(model):
            return {name: self.score_loader(model, name, outputs, check_stop) for name in self.feeds}

    def score_loader(
        self, model: nn.Module, name: str, outputs: Outputs, check_stop: Callable[[], None]
    ) -> dict[str, float]:
        """Return one loader's scores in every process, and leave its pictures and tables in `outputs`."""
        measurer = self.scorer.measurer_for_pass(self.device, self.group.is_main)
        loader_pass = LoaderPass(name, safe_name(name) if len(self.feeds) > 1 else "", measurer, outputs)
        outputs.picture_folders[name] = loader_pass.pictures
        self.score_batches(model, loader_pass, check_stop)
        if outputs.pictures and outputs.worst and measurer is not None:
            self.draw_summary(model, loader_pass, outputs.worst / loader_pass.subfolder)
        scores = self.group.run_on_main(partial(loader_pass.scores, self.weightings[name].count))
        if isinstance(measurer, MetricPass):
            modes, extremes = self.group.run_on_main(lambda: (measurer.modes, measurer.extremes))
            self.metric_modes |= modes
            self.metric_extremes |= extremes
        if outputs.detailed and getattr(measurer, "breakdown", None):
            outputs.breakdowns[name] = self.group.run_on_main(loader_pass.breakdown)
        return scores

    def score_batches(
        self, model: nn.Module, loader_pass: LoaderPass, check_stop: Callable[[], None]
    ) -> None:
        """Score a loader's batches, and add their results to `loader_pass` in the main process.

        The processes take whole batches in turn, so the results arrive in the loader's order.
        """
        feed, group, outputs = self.feeds[loader_pass.name], self.group, loader_pass.outputs
        draw = bool(outputs.pictures) and hasattr(self.structure.visualizer, "visualize")
        weighting = self.weightings.get(loader_pass.name)
        is_first_pass = weighting is None or weighting.model is not model
        if is_first_pass:
            self.weightings[loader_pass.name] = LossWeighting(model, self.structure.builder)
        weighting = self.weightings[loader_pass.name]
        score = partial(self.scorer.score, model, loader_pass.measurer, files=bool(outputs.results))
        batches = feed.first_epoch_sharded(group.share)
        with closing(batches), progress_bar(feed.batches_left(), loader_pass.name, "batch") as bar:
            for turn, batch in enumerate(islice(batches, self.max_scored_batches)):
                check_stop()
                if draw:
                    draw = group.run_on_main(lambda: not loader_pass.pictures.is_full)
                index = turn * group.size + group.rank
                is_first = is_first_pass and not turn
                if is_first:
                    self.check_first_batch(weighting, batch)
                pictures = outputs.max_pictures if draw else 0
                checks_pairs = is_first and not self.structure.all_pairs
                options = {"pictures": pictures, "count": weighting.count, "checks_pairs": checks_pairs}
                # A rank with no batch left must still send its shards of a sharded model to the other ranks.
                local_result = self.run_alone(
                    partial(score, batch, index, **options) if batch and batch.samples else lambda: None
                )
                for result in filter(None, group.gather(local_result)):
                    loader_pass.add(result)
                    bar.update()

    def check_first_batch(self, weighting: LossWeighting, batch: Batch | None) -> None:
        """Settle how a loader's losses are weighted, and refuse a model that would wait for other processes.

        Every process must call this. `batch` is None in a process that has none.
        """

        def observe() -> Finding:
            """Run the checks on this process's batch, and return what they show of the loss."""
            if not batch:
                return None
            passes = partial(DryPasses, weighting.model, batch, self.device, self.scorer.precision)
            if self.group.size > 1:
                self.scorer.require_independent(passes())
            return weighting.observe(passes) if self.scorer.reports_loss else None

        finding = self.run_alone(observe)
        if self.scorer.reports_loss and not weighting.settle(finding, self.group, accumulates=False):
            log.warning(weighting.describe_dependence())

    def draw_summary(self, model: nn.Module, loader_pass: LoaderPass, worst_folder: Path) -> None:
        """Save the pictures of a pass's worst samples, and those of the visualizer's `summarize`.

        Only the main process draws. The other ranks must call this too, since a sharded model needs their
        shards.
        """
        if not self.group.is_main:
            self.run_alone(lambda: None)
            return
        worst_images = self.run_alone(partial(self.draw_worst, model, loader_pass, worst_folder))
        if summarize := getattr(self.structure.visualizer, "summarize", None):
            loader_pass.pictures.limit = None
            loader_pass.pictures.add(summarize(loader_pass.raws, worst_images))

    def draw_worst(self, model: nn.Module, loader_pass: LoaderPass, folder: Path) -> list[Image.Image]:
        """Save and return pictures of the samples with the largest errors, by the measurer's `sample_errors`.

        Those samples are known only after the pass, so each goes through the model again, alone.
        """
        feed = self.feeds[loader_pass.name]
        sample_errors = getattr(self.structure.measurer, "sample_errors", None)
        if not (sample_errors and feed.has_indices and hasattr(self.structure.visualizer, "visualize")):
            return []
        errors_by_batch = [sample_errors(raw) for raw in loader_pass.raws]
        if any(errors is None for errors in errors_by_batch):
            return []
        saved_pictures = prepare_worst_folder(folder)
        images = []
        indices = worst_samples(errors_by_batch, loader_pass.samples, self.settings.max_pictures)
        for place, index in enumerate(indices, 1):
            batch = feed.batch_of_sample(index)
            pictures = self.scorer.score(
                model, loader_pass.measurer, batch, index, pictures=None, files=False
            ).pictures
            saved_pictures.add_rendered(
                {f"worst_{place}_{name}": picture for name, picture in pictures.items()}
            )
            images += [
                Image.fromarray(picture) for picture in pictures.values() if not isinstance(picture, str)
            ]
        return images

    def close(self) -> None:
        """End the loaders' workers."""
        for feed in self.feeds.values():
            feed.close()
