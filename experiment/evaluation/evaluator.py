"""Scoring a model. Validation, the final test and `labrig eval` all come through here."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from PIL import Image
from torch import nn

from concern.errors import InputError
from concern.files import UniqueNames, safe_name
from concern.imaging.pictures import PictureFolder, render_pictures
from concern.meters import RunningMeans
from concern.seeding import seed_globals
from concern.tensors import to_device
from data.loading.feeds import Batch, Feed
from experiment.distributed.parallelism import Parallelism
from experiment.evaluation.metric_pass import MetricPass
from experiment.evaluation.outputs import BatchResult, Outputs, worst_pictures, worst_samples, write_results
from experiment.evaluation.settings import ValidationSettings
from experiment.evaluation.values import as_floats
from experiment.model.db_calls import output_call
from experiment.model.forward import autocast, count_of, evaluating, read_loss
from experiment.run.console import progress_bar
from experiment.run.directions import Mode
from experiment.run.scores import Scores
from structure.structure import Structure

log = logging.getLogger("labrig")

Measure = Callable[[Any, Any], Any] | None  # the measurer's `validate_measure`


class Evaluator:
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
        self.structure, self.settings = structure, settings
        self.seed, self.precision = seed, precision
        self.device, self.group, self.run_alone = device, parallelism.group, parallelism.run_alone
        self.most_batches: int | None = None  # a rehearsal scores only the first few of each loader
        self.flags = flags
        self.modes: dict[str, Mode] = {}  # of the scores whose metrics say which is better
        representer = structure.representer
        self.represent = output_call(representer.represent, representer, flags) if representer else None
        self.feeds = {
            name: loader.feed(
                seed, False, device.type == "cuda", max_batches, self.group, None, training_feed
            )
            for name, loader in settings.data_loaders.items()
        }

    def main_metric(self, scores: Scores) -> str:
        """The measurer's `main_metric`, or else the first that it gives."""
        first_loader = next(iter(scores.values()))
        name = getattr(self.structure.measurer, "main_metric", None) or next(iter(first_loader))
        return f"{name}_mean" if name not in first_loader and f"{name}_mean" in first_loader else name

    def begin_measuring(self, model: nn.Module) -> Any:
        """The measurer for one pass over a loader."""
        measurer: Any = self.structure.measurer
        if measurer is not None and not hasattr(measurer, "gather_measure"):
            measurer = MetricPass(measurer, model, self.device, self.group.is_main)
        return measurer

    def evaluate(
        self, model: nn.Module, outputs: Outputs, check_stop: Callable[[], None] = lambda: None
    ) -> Scores:
        """Score every loader. `check_stop` is called before each batch, and may raise to end the pass."""
        with evaluating(model):
            return {name: self.score(model, name, outputs, check_stop) for name in self.feeds}

    def score(
        self, model: nn.Module, name: str, outputs: Outputs, check_stop: Callable[[], None]
    ) -> dict[str, float]:
        """The processes take whole batches in turn, and the main one collects their results in that order."""
        feed, group, measurer = self.feeds[name], self.group, self.begin_measuring(model)
        measure = (
            output_call(measurer.validate_measure, self.structure.representer, self.flags)
            if measurer
            else None
        )
        subfolder = safe_name(name) if len(self.feeds) > 1 else ""
        saved_pictures = outputs.picture_folders[name] = PictureFolder(
            (outputs.pictures or Path()) / subfolder, outputs.max_pictures
        )
        draw = bool(outputs.pictures) and hasattr(self.structure.visualizer, "visualize")
        is_metric = isinstance(measurer, MetricPass)
        raws, samples, losses, file_names = [], [], RunningMeans(), UniqueNames()
        batches = feed.first_epoch_sharded(group.share)
        with closing(batches), progress_bar(feed.batches_left(), name, "batch") as bar:
            for turn, batch in enumerate(islice(batches, self.most_batches)):
                check_stop()
                if draw:
                    draw = group.run_on_main(lambda: not saved_pictures.full)
                index = turn * group.size + group.rank
                own = self.run_alone(
                    partial(self.run_batch, model, measure, batch, index, draw, bool(outputs.results))
                    if batch
                    else lambda: None
                )
                for result in filter(None, group.gather(own)):
                    raws.append(measurer.take_in(result.raw) if is_metric else result.raw)
                    samples.append(result.samples)
                    for key, value in result.losses.items():
                        losses.add(key, value, result.loss_count)
                    saved_pictures.add_rendered(result.pictures)
                    if outputs.results and result.files:
                        write_results(result.files, outputs.results / subfolder, file_names)
                    outputs.count_time(name, result)
                    bar.update()
        if outputs.pictures and outputs.worst and measurer:
            draw_worst = partial(
                self.draw_worst, model, measure, feed, raws, samples, outputs.worst / subfolder
            )
            worst = self.run_alone(draw_worst if group.is_main else list)
            if group.is_main and (summarize := getattr(self.structure.visualizer, "summarize", None)):
                saved_pictures.limit = None
                saved_pictures.add(summarize(raws, worst))
        scores = group.run_on_main(lambda: self.gather_scores(measurer, raws, losses.take()))
        if is_metric:
            self.modes |= group.run_on_main(lambda: measurer.modes)
        breakdown = getattr(measurer, "breakdown", None)
        if outputs.detailed and breakdown:
            outputs.breakdowns[name] = group.run_on_main(
                lambda: {row: as_floats(values) for row, values in breakdown(raws).items()}
            )
        return scores

    def gather_scores(self, measurer: Any, raws: list[Any], losses: dict[str, float]) -> dict[str, float]:
        metrics = as_floats(measurer.gather_measure(raws, log)) if measurer else {}
        if not (metrics or losses):
            raise InputError(
                "a validation loader has no loss to report: `loss_count` is 0 for all its batches"
            )
        return metrics | {name: value for name, value in losses.items() if name not in metrics}

    def draw_worst(
        self,
        model: nn.Module,
        measure: Measure,
        feed: Feed,
        raws: list[Any],
        samples: list[Any],
        folder: Path,
    ) -> list[Image.Image]:
        """The worst samples are known only now, so they go through the model again, each alone."""
        errors = getattr(self.structure.measurer, "sample_errors", None)
        if not (errors and feed.has_indices and hasattr(self.structure.visualizer, "visualize")):
            return []
        amounts = list(map(errors, raws))
        if any(one is None for one in amounts):
            return []
        saved_pictures, worst = worst_pictures(folder), []
        indices = worst_samples(amounts, samples, self.settings.max_pictures)
        for place, index in enumerate(indices, 1):
            batch = feed.batch_of_sample(index)
            pictures = self.run_batch(model, measure, batch, index, draw=True, files=False).pictures
            saved_pictures.add_rendered(
                {f"worst_{place}_{name}": picture for name, picture in pictures.items()}
            )
            worst += [Image.fromarray(one) for one in pictures.values() if not isinstance(one, str)]
        return worst

    def run_batch(
        self, model: nn.Module, measure: Measure, fetched: Batch, index: int, draw: bool, files: bool
    ) -> BatchResult:
        representer = self.structure.representer
        visualizer: Any = self.structure.visualizer
        batch, result = to_device(fetched.content, self.device), BatchResult(fetched.samples)
        if measure is None or self.settings.loss:
            result.loss_count = count_of(fetched, getattr(model, "loss_count", None))
            if result.loss_count:  # a mean over nothing is NaN
                result.losses = read_loss(self.forward(model, batch, index, training=True))[1]
        if not (measure or representer or draw):
            return result
        started = perf_counter()
        interested = pred = self.forward(model, batch, index, training=False)
        output = self.represent(batch, pred) if self.represent else pred
        result.seconds = perf_counter() - started
        if measure:
            result.raw = measure(batch, output)
            if type(result.raw) is tuple and len(result.raw) == 2:
                result.raw, interested = result.raw
        if draw:
            result.pictures = render_pictures(visualizer.visualize(batch, output, interested))
        if files and hasattr(representer, "result_files"):
            result.files = list(representer.result_files(batch, output))  # type: ignore[union-attr]
        return result

    def forward(self, model: nn.Module, batch: Any, index: int, training: bool) -> Any:
        seed_globals(self.seed, "validation", "forward", index, device=self.device)
        with autocast(self.device, self.precision):
            return model(batch, training=training)

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()
