"""Scoring a model. Validation, the final test and `labrig eval` all come through here."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from concern.errors import InputError
from concern.files import UniqueNames, safe_name
from concern.meters import Tally
from concern.pictures import Album
from concern.seeding import seed_globals
from concern.tensors import to_device
from experiment.console import progress_bar
from experiment.db_calls import output_call
from experiment.forward import autocast, own_name, read_loss
from experiment.monitor import Scores
from experiment.settings import ValidationSettings

if TYPE_CHECKING:
    from experiment.experiment import Experiment

log = logging.getLogger("labrig")


@dataclass
class Outputs:
    """Where one pass leaves its files: in a folder for each loader, if there are several."""

    pictures: Path | None = None
    max_pictures: int | None = None
    results: Path | None = None
    albums: dict[str, Album] = field(default_factory=dict)
    detailed: bool = False  # ask the measurer for its `breakdown` too
    breakdowns: dict[str, Scores] = field(default_factory=dict)
    seconds: dict[str, tuple[float, int]] = field(
        default_factory=dict
    )  # to make the outputs of so many samples


class Evaluator:
    def __init__(self, experiment: "Experiment", settings: ValidationSettings, device: torch.device) -> None:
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
        measurer, representer, feed = self.structure.measurer, self.structure.representer, self.feeds[name]
        own_folder = safe_name(name) if len(self.feeds) > 1 else ""
        visualize = getattr(self.structure.visualizer, "visualize", None) if outputs.pictures else None
        album = outputs.albums[name] = Album((outputs.pictures or Path()) / own_folder, outputs.max_pictures)
        raws, losses, names = [], Tally(), UniqueNames()
        with progress_bar(feed.batches_left(), name, "batch") as bar:
            for index, fetched in enumerate(feed.once()):
                check_in()
                batch = to_device(fetched.content, self.device)
                if measurer is None or self.settings.loss:
                    for key, value in read_loss(self.call(model, batch, index, training=True))[1].items():
                        losses.add(key, value, len(fetched.samples))
                if measurer or representer or visualize:
                    started = perf_counter()
                    interested = pred = self.call(model, batch, index, training=False)
                    output = self.represent(batch, pred) if representer else pred
                    seconds, samples = outputs.seconds.get(name, (0, 0))
                    outputs.seconds[name] = (
                        seconds + perf_counter() - started,
                        samples + len(fetched.samples),
                    )
                    if measurer:
                        raw = self.measure(batch, output)
                        raw, interested = raw if type(raw) is tuple and len(raw) == 2 else (raw, pred)
                        raws.append(raw)
                    if visualize and not album.full:
                        album.add(visualize(batch, output, interested))
                    if outputs.results and hasattr(representer, "result_files"):
                        files = representer.result_files(batch, output)  # type: ignore[union-attr]
                        write_results(files, outputs.results / own_folder, names)
                bar.update()
        if outputs.detailed and (breakdown := getattr(measurer, "breakdown", None)):
            outputs.breakdowns[name] = {row: as_floats(values) for row, values in breakdown(raws).items()}
        metrics = as_floats(measurer.gather_measure(raws, log)) if measurer else {}
        return metrics | {key: value for key, value in losses.take().items() if key not in metrics}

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


def plot(experiment: "Experiment", model: nn.Module, device: torch.device, folder: Path) -> Album:
    """Save what the visualizer makes from the model alone."""
    album = Album(folder)
    if draw := getattr(experiment.structure.visualizer, "plot", None):
        seed_globals(experiment.seed, "plot", device=device)
        with evaluating(model):
            album.add(draw(model))
    return album


def write_results(files: Iterator[tuple[str, str]], folder: Path, names: UniqueNames) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files:
        stem, dot, suffix = name.rpartition(".")
        unique = names(stem, dot + safe_name(suffix)) if dot else names(name, "")
        (folder / unique).write_text(text, encoding="utf-8")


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
