"""Running a trained detector on its validation images at several sizes, and choosing the best settings."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.config.plan import Call
from concern.errors import InputError, suggest
from concern.files import display_path
from concern.tensors import to_device
from experiment.checkpoints.file import read_checkpoint
from experiment.config import ExperimentConfig
from experiment.distributed.parallelism import Parallelism
from experiment.experiment import Experiment
from experiment.inference.loading import load_weights
from experiment.inference.overrides import TRAINING_SETTINGS, require_effect
from experiment.inference.preparation import is_subclass
from experiment.inference.stored_config import settings_for
from experiment.model.forward import evaluating
from experiment.run.console import progress_bar
from experiment.run.folder import run_of
from experiment.tasks.detection.thresholds.grid import NOISE, Grid, Point
from experiment.tasks.detection.thresholds.sizes import (
    Resizing,
    describe_size,
    has_one_size,
    resizers_in,
    scale_resizing,
)
from experiment.tasks.detection.thresholds.tallies import ScoresByPoint, make_tally
from experiment.workflows.context import in_run_directory, showing_messages, torch_settings
from experiment.workflows.evaluate import build_for_scoring
from experiment.workflows.evaluators import make_evaluator
from experiment.workflows.parallel import joining_group
from structure.detection.representer import SegDetectorRepresenter

log = logging.getLogger("labrig")

# Each row has the factors of the size that are tried in turn, going away from the experiment's own size.
SIZE_LADDERS = ((1.125, 1.25, 1.5, 1.75, 2.0), (0.875, 0.75, 0.625, 0.5))
PATIENCE = 2  # A ladder is left after this many sizes in a row that gain nothing.
POOR_FMEASURE = 0.5  # After a size that scores under this, the next size tries the whole grid.


@dataclass
class Outcome:
    """The scores of one size and one setting of the representer. `resizing` is None if the size is kept."""

    resizing: Resizing | None
    point: Point
    scores: dict[str, float]

    @property
    def fmeasure(self) -> float:
        """The score by which outcomes are compared."""
        return self.scores["fmeasure"]


@dataclass
class Choice:
    """The result of a search for a detector's size and thresholds.

    Args:
        loader: The name of the validation loader on which they were chosen.
        before: The outcome of the experiment's own settings.
        by_size: The outcome that was chosen at each size, in the order in which the sizes were tried.
        chosen: The best of those, or `before` if none is better.
    """

    loader: str
    before: Outcome
    by_size: list[Outcome]
    chosen: Outcome


def require_detector(config: ExperimentConfig) -> None:
    """Raise InputError unless the experiment has a text detector's representer, and a measurer."""
    structure = config.settings.structure
    if not (structure.representer and is_subclass(structure.representer.component, SegDetectorRepresenter)):
        raise InputError(
            "`find thresholds` is for a text detector, whose `structure.representer` is a "
            f"SegDetectorRepresenter; {config.title} has no such representer"
        )
    if not (structure.measurer and hasattr(structure.measurer.component, "gather_measure")):
        raise InputError(
            "the thresholds are chosen by a measurer's score; set `structure.measurer=QuadMeasurer`"
        )


def choose_validation_loader(config: ExperimentConfig, name: str | None) -> str:
    """Return `name`, or else the first validation loader whose dataset is not also one of `evaluation`.

    Raise InputError if `validation` has no such loader.
    """
    loaders, test_loaders = config.settings.validation.data_loaders, config.settings.evaluation.data_loaders
    if not loaders or (name in test_loaders and name not in loaders):
        raise InputError(
            "thresholds are chosen on `validation.data_loaders`, and never on the test images of "
            "`evaluation`; add a loader there with images that training has not seen"
        )
    if name is not None:
        if name not in loaders:
            raise InputError(f"--data: there is no validation loader `{name}`; {suggest(name, loaders)}")
        return name
    test_datasets = [settings_for(loader.arguments.get("dataset")) for loader in test_loaders.values()]
    for loader_name, loader in loaders.items():
        if settings_for(loader.arguments.get("dataset")) not in test_datasets:
            return loader_name
    raise InputError(
        "`validation` has only the test images of `evaluation`, whose score a choice on them would inflate; "
        f"add a loader with other images, or insist with --data {next(iter(loaders))}"
    )


def find_thresholds(config: ExperimentConfig, path: Path, loader_name: str, keeps_size: bool) -> Choice:
    """Choose the size and the thresholds that score best on a validation loader, for the checkpoint `path`.

    The model, the data and the precision are those of `labrig eval`, so that command gives the same scores.
    """
    section: Any = config.settings.validation.call
    loader: Call = section.arguments["data_loaders"][loader_name]
    section = replace(section, arguments=section.arguments | {"data_loaders": {loader_name: loader}})
    resizers = resizers_in(loader)
    with showing_messages(config) as console, joining_group(config) as (group, device):
        checkpoint = read_checkpoint(path)
        require_effect(config, checkpoint, path, TRAINING_SETTINGS)
        with torch_settings(config, checkpoint.get("threads")), in_run_directory(config):
            experiment, _, model, parallelism = build_for_scoring(
                config, section, run_of(path), group, device
            )
            load_weights(model, checkpoint, path, config)
            del checkpoint
            log.info(f"choosing for {display_path(path)}, on the validation loader `{loader_name}`")
            if not has_one_size(resizers):
                log.info("the size is kept, since no single Resize or ShortSide under `only_resize` sets it")
                resizers = []
            console.take_backlog()
            with closing(parallelism), evaluating(model):
                processes = config.construction.build(resizers)
                return Search(experiment, model, device, parallelism, processes, keeps_size).run(loader_name)


@dataclass
class Search:
    """A search for a trained detector's size and thresholds, on the one loader of `experiment.evaluation`.

    Args:
        resizers: The AugmentDetectionData objects that set the size of the loader's images. The search
            changes their augmenters. With none, it tries only the thresholds.
        keeps_size: Whether to try only the thresholds in any case.
    """

    experiment: Experiment
    model: nn.Module
    device: torch.device
    parallelism: Parallelism
    resizers: list[Any]
    keeps_size: bool

    def run(self, loader_name: str) -> Choice:
        """Try the whole grid at the experiment's size, and then larger and smaller sizes while they gain."""
        representer: Any = self.experiment.structure.representer
        own_point = Point.of(representer)
        own_size = self.resizers[0].augmenters[0] if self.resizers else None
        grid = Grid.including(own_point)
        scores = self.score(own_size, grid)
        before = Outcome(own_size, own_point, scores[own_point])
        by_size = [best_outcome(own_size, grid, scores)]
        for factors in SIZE_LADDERS if own_size and not self.keeps_size else ():
            by_size += self.climb(by_size[0], factors, grid)
        chosen = before
        for outcome in by_size:
            # Another size changes the time that an image takes, so it must gain more than noise.
            if outcome.fmeasure > chosen.fmeasure + (0 if outcome.resizing == own_size else NOISE):
                chosen = outcome
        return Choice(loader_name, before, by_size, chosen)

    def climb(self, start: Outcome, factors: tuple[float, ...], grid: Grid) -> list[Outcome]:
        """Return the best outcome at each of these multiples of the size of `start`, until they stop gaining.

        The best settings move slowly with the size, so each size tries only those near the previous size's.
        """
        assert start.resizing
        outcomes = [start]
        for factor in factors:
            previous = outcomes[-1]
            resizing = scale_resizing(start.resizing, factor)
            if resizing == previous.resizing:
                continue
            part = replace(grid.near(previous.point), box_threshes=grid.box_threshes)
            is_poor = previous.fmeasure < POOR_FMEASURE
            outcomes.append(best_outcome(resizing, grid, self.score(resizing, grid if is_poor else part)))
            fmeasures = [outcome.fmeasure for outcome in outcomes]
            sizes_since_best = len(fmeasures) - 1 - fmeasures.index(max(fmeasures))
            if sizes_since_best >= PATIENCE:
                break
        *earlier, last = outcomes
        if earlier and last.fmeasure > max(outcome.fmeasure for outcome in earlier) + NOISE:
            size = describe_size(last.resizing)
            log.info(f"the score still rises at {size}; to go further, search again with the choice's file")
        return outcomes[1:]

    def score(self, resizing: Resizing | None, grid: Grid) -> ScoresByPoint:
        """Run the model once on each image at this size, and return the scores of every point of the grid."""
        for resizer in self.resizers:
            resizer.augmenters = [resizing]
        structure: Any = self.experiment.structure
        tally = make_tally(structure.representer, structure.measurer, grid.points())
        assert self.experiment.evaluation
        # A new evaluator has new workers, which get the new size.
        evaluator = make_evaluator(self.experiment, self.experiment.evaluation, self.device, self.parallelism)
        [feed] = evaluator.feeds.values()
        with (
            closing(evaluator),
            closing(feed.first_epoch()) as batches,
            progress_bar(feed.batches_left(), describe_size(resizing), "batch") as bar,
        ):
            for index, fetched in enumerate(batches):
                batch = to_device(fetched.content, self.device)
                pred = evaluator.scorer.forward(self.model, batch, index, training=False)
                with without_warnings():
                    tally.add(batch, pred)
                bar.update()
        with without_warnings():
            return tally.scores()


def best_outcome(resizing: Resizing | None, grid: Grid, scores: ScoresByPoint) -> Outcome:
    """Choose among the points that were scored at one size, and log the choice."""
    point = grid.choose({point: point_scores["fmeasure"] for point, point_scores in scores.items()})
    outcome = Outcome(resizing, point, scores[point])
    log.info(f"{describe_size(resizing)}: fmeasure {outcome.fmeasure:.4f}, from {len(scores)} settings")
    return outcome


@contextmanager
def without_warnings() -> Iterator[None]:
    """Drop labrig's messages during the block, since each of a grid's many poor settings would cause some."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    log.addFilter(is_error)
    try:
        yield
    finally:
        log.removeFilter(is_error)
