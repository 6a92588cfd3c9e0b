"""Scoring many settings of the representer on one prediction of the model, batch by batch."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from concern.errors import InputError
from experiment.evaluation.raw_results import RawResults
from experiment.evaluation.values import as_floats
from experiment.model.db_calls import output_call
from experiment.tasks.detection.thresholds.grid import Point
from structure.detection.icdar import Overlaps
from structure.detection.measurer import QuadMeasurer, require_polygons, scores_from_counts
from structure.detection.representer import SegDetectorRepresenter

log = logging.getLogger("labrig")

ScoresByPoint = dict[Point, dict[str, float]]


class CountTally:
    """The counts of QuadMeasurer's protocol for each setting. Its memory does not grow with the images.

    Settings that differ only in `box_thresh` share their regions, and the overlaps with the labels.
    """

    def __init__(self, representer: SegDetectorRepresenter, points: Sequence[Point]) -> None:
        self.representer = representer
        self.counts: dict[Point, Counter[str]] = {point: Counter() for point in points}
        self.groups: dict[tuple[Any, ...], list[Point]] = defaultdict(list)
        for point in points:
            self.groups[point.growth_key, point.growth, point.thresh].append(point)

    def add(self, batch: dict[str, Any], pred: Any) -> None:
        """Add the matches of one batch, for which the model predicted `pred`, to each setting's counts."""
        require_polygons(batch)
        maps = self.representer.chosen_maps(pred).float().cpu()  # They leave the GPU only once.
        for points in self.groups.values():
            representer = min(points).apply_to(self.representer)  # This has the lowest `box_thresh`.
            regions, scores_by_image = representer.represent(batch, {representer.dest: maps})
            overlaps = Overlaps(batch["polygons"], batch["ignore_tags"], regions)
            scores = np.fromiter(chain.from_iterable(scores_by_image), float)
            for point in points:
                self.counts[point].update(overlaps.counts(scores >= point.box_thresh))

    def scores(self) -> ScoresByPoint:
        """Return the precision, the recall and the F-measure of each setting."""
        return {point: scores_from_counts(counts) for point, counts in self.counts.items()}


class MeasurerTally:
    """The measurer's raw results for each setting, for a user's own measurer or method `represent`.

    Such code may use `box_thresh` in any way, so it runs for every setting.
    """

    def __init__(self, representer: SegDetectorRepresenter, measurer: Any, points: Sequence[Point]) -> None:
        self.representers = {point: point.apply_to(representer) for point in points}
        self.measurer = measurer
        self.raw_results = RawResults(measurer, False)
        self.raws: dict[Point, list[Any]] = {point: [] for point in points}

    def add(self, batch: dict[str, Any], pred: Any) -> None:
        """Measure one batch, for which the model predicted `pred`, with each setting."""
        for point, representer in self.representers.items():
            output = output_call(representer.represent, representer, {})(batch, pred)
            result = output_call(self.measurer.validate_measure, representer, {})(batch, output)
            self.raws[point].append(self.raw_results.split(result, pred)[0])

    def scores(self) -> ScoresByPoint:
        """Return the measurer's scores for each setting. Raise InputError unless they include `fmeasure`."""
        scores = {}
        for point, raws in self.raws.items():
            scores[point] = as_floats(self.measurer.gather_measure(raws, log))
            if "fmeasure" not in scores[point]:
                raise InputError(
                    f"the thresholds are chosen by the score `fmeasure`, but {type(self.measurer).__name__} "
                    f"gives only {', '.join(scores[point])}; add that score, or set "
                    "`structure.measurer=QuadMeasurer`"
                )
        return scores


def make_tally(
    representer: SegDetectorRepresenter, measurer: Any, points: Sequence[Point]
) -> CountTally | MeasurerTally:
    """Return the fastest tally that gives, for each of the `points`, the scores that `labrig eval` would."""
    if type(measurer) is QuadMeasurer and type(representer).represent is SegDetectorRepresenter.represent:
        return CountTally(representer, points)
    return MeasurerTally(representer, measurer, points)
