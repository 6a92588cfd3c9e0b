"""Scoring a model. Validation, the final test and `labrig eval` all come through here."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import nn

from concern.errors import InputError
from concern.files import UniqueNames, safe_name
from concern.imaging.pictures import PictureFolder, render_pictures
from concern.meters import RunningMeans
from concern.seeding import seed_globals
from concern.tensors import to_device
from data.feeds import Batch, Feed, IndexedFeed
from experiment.console import progress_bar
from experiment.db_calls import output_call
from experiment.distributed.group import Group
from experiment.findings import Finding, Outputs, worst_album, worst_samples, write_results
from experiment.forward import autocast, own_name, read_loss
from experiment.monitor import Scores
from experiment.settings import ValidationSettings

if TYPE_CHECKING:
    from experiment.experiment import Experiment

log = logging.getLogger("labrig")


class Evaluator:
    def __init__(
        self, experiment: "Experiment", settings: ValidationSettings, device: torch.device, group: Group
    ) -> None:
        self.group = group
        self.experiment = experiment
        self.structure = experiment.structure
        self.settings = settings
        self.device = device
        representer, measurer = self.structure.representer, self.structure.measurer
        if representer:
            self.represent = output_call(representer.represent, representer, experiment.cmd)
        if measurer:
            self.measure = output_call(measurer.validate_measure, representer, experiment.cmd)
        self.feeds = {
            name: loader.feed(experiment.seed, False, device.type == "cuda", experiment.most_batches)
            for name, loader in settings.data_loaders.items()
        }

    def main_metric(self, scores: Scores) -> str:
        """The measurer's `main_metric`, or else the first that it gives."""
        return getattr(self.structure.measurer, "main_metric", None) or next(
            iter(next(iter(scores.values())))
        )

    def evaluate(
        self, model: nn.Module, outputs: Outputs, check_in: Callable[[], None] = lambda: None
    ) -> Scores:
        """Score every loader. `check_in` is called before each batch, and may raise to end the pass."""
        with evaluating(model):
            return {name: self.score(model, name, outputs, check_in) for name in self.feeds}

    def score(
        self, model: nn.Module, name: str, outputs: Outputs, check_in: Callable[[], None]
    ) -> dict[str, float]:
        """The processes take whole batches in turn, and the first collects their findings in that order."""
        feed, group, measurer = self.feeds[name], self.group, self.structure.measurer
        own_folder = safe_name(name) if len(self.feeds) > 1 else ""
        album = outputs.albums[name] = PictureFolder(
            (outputs.pictures or Path()) / own_folder, outputs.max_pictures
        )
        draw = bool(outputs.pictures) and hasattr(self.structure.visualizer, "visualize")
        raws, samples, losses, names = [], [], RunningMeans(), UniqueNames()
        with progress_bar(feed.batches_left(), name, "batch") as bar:
            for turn, batch in enumerate(feed.first_epoch_sharded(group.share)):
                check_in()
                draw = draw and group.first_does(lambda: not album.full)
                index = turn * group.size + group.rank
                own = batch and self.examine(model, batch, index, draw, bool(outputs.results))
                for finding in filter(None, group.gather(own)):
                    raws.append(finding.raw)
                    samples.append(finding.samples)
                    for key, value in finding.losses.items():
                        losses.add(key, value, len(finding.samples))
                    album.add_rendered(finding.pictures)
                    if outputs.results and finding.files:
                        write_results(finding.files, outputs.results / own_folder, names)
                    outputs.count_time(name, finding)
                    bar.update()

        def conclude() -> tuple[dict[str, float], Scores]:
            if outputs.pictures and outputs.worst and measurer:
                worst = self.draw_worst(model, feed, raws, samples, outputs.worst / own_folder)
                if summarize := getattr(self.structure.visualizer, "summarize", None):
                    album.limit = None
                    album.add(summarize(raws, worst))
            breakdown = getattr(measurer, "breakdown", None) if outputs.detailed else None
            rows = {row: as_floats(values) for row, values in breakdown(raws).items()} if breakdown else {}
            metrics = as_floats(measurer.gather_measure(raws, log)) if measurer else {}
            return metrics | {key: value for key, value in losses.take().items() if key not in metrics}, rows

        metrics, rows = group.first_does(conclude)
        if outputs.detailed and hasattr(measurer, "breakdown"):
            outputs.breakdowns[name] = rows
        return metrics

    def draw_worst(
        self, model: nn.Module, feed: Feed, raws: list[Any], samples: list[Any], folder: Path
    ) -> list[Image.Image]:
        """The worst samples are known only now, so they go through the model again, each alone."""
        errors = getattr(self.structure.measurer, "sample_errors", None)
        if not (errors and isinstance(feed, IndexedFeed) and hasattr(self.structure.visualizer, "visualize")):
            return []
        amounts = list(map(errors, raws))
        if any(one is None for one in amounts):
            return []
        album, worst = worst_album(folder), []
        indices = worst_samples(amounts, samples, self.settings.max_pictures)
        for place, index in enumerate(indices, 1):
            pictures = self.examine(model, feed.single(index), index, draw=True, files=False).pictures
            album.add_rendered({f"worst_{place}_{name}": picture for name, picture in pictures.items()})
            worst += [Image.fromarray(one) for one in pictures.values() if not isinstance(one, str)]
        return worst

    def examine(self, model: nn.Module, fetched: Batch, index: int, draw: bool, files: bool) -> Finding:
        measurer, representer = self.structure.measurer, self.structure.representer
        visualizer: Any = self.structure.visualizer
        batch, finding = to_device(fetched.content, self.device), Finding(fetched.samples)
        if measurer is None or self.settings.loss:
            finding.losses = read_loss(self.call(model, batch, index, training=True))[1]
        if not (measurer or representer or draw):
            return finding
        started = perf_counter()
        interested = pred = self.call(model, batch, index, training=False)
        output = self.represent(batch, pred) if representer else pred
        finding.seconds = perf_counter() - started
        if measurer:
            raw = self.measure(batch, output)
            finding.raw, interested = raw if type(raw) is tuple and len(raw) == 2 else (raw, pred)
        if draw:
            finding.pictures = render_pictures(visualizer.visualize(batch, output, interested))
        if files and hasattr(representer, "result_files"):
            finding.files = list(representer.result_files(batch, output))  # type: ignore[union-attr]
        return finding

    def call(self, model: nn.Module, batch: Any, index: int, training: bool) -> Any:
        seed_globals(self.experiment.seed, "validation", "forward", index, device=self.device)
        with autocast(self.device, self.experiment.precision):
            return model(batch, training=training)

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def plot(experiment: "Experiment", model: nn.Module, device: torch.device, folder: Path) -> PictureFolder:
    """Save what the visualizer makes from the model alone."""
    album = PictureFolder(folder)
    if draw := getattr(experiment.structure.visualizer, "plot", None):
        seed_globals(experiment.seed, "plot", device=device)
        with evaluating(model):
            album.add(draw(model))
    return album


def as_floats(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping) or not metrics:
        raise InputError(f"the measurer's gather_measure must return a dict of scores, not {metrics!r:.60}")
    floats = {}
    for name, value in metrics.items():
        try:
            floats[own_name(name)] = float(value.avg if hasattr(value, "avg") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"the measurer's `{name}` must be one number, not {value!r:.60}") from None
    return floats
