"""The parts of `labrig find thresholds`. test_recipes.py runs the command on a trained detector."""

import cv2
import numpy as np
import pytest
import torch

from data.detection.augmenters import Resize, ShortSide, Size
from experiment.tasks.detection.thresholds.grid import Grid, Point
from experiment.tasks.detection.thresholds.search import SIZE_LADDERS, Outcome, Search
from experiment.tasks.detection.thresholds.sizes import as_written, scale_resizing
from experiment.tasks.detection.thresholds.tallies import CountTally, MeasurerTally, make_tally
from structure.detection.measurer import QuadMeasurer
from structure.detection.representer import SegDetectorRepresenter
from tests.detection.test_geometry import box


class UsersMeasurer(QuadMeasurer):
    pass


@pytest.mark.parametrize("options", [{}, {"polygon": True}, {"max_candidates": 3}])
def test_shared_regions_score_as_the_measurer_scores_each_setting(options):
    labels = [
        box(10 + 60 * column, 10 + 30 * row, 56 + 60 * column, 32 + 30 * row)
        for row in range(3)
        for column in range(2)
    ]
    probability = np.zeros((100, 190), np.float32)
    for label, level in zip([*labels, box(130, 10, 176, 32)], np.linspace(0.4, 1, 7), strict=True):
        (left, top), (right, bottom) = label.min(0).astype(int), label.max(0).astype(int)
        probability[top + 5 : bottom - 5, left + 5 : right - 5] = level
    pred = torch.from_numpy(cv2.GaussianBlur(probability, (0, 0), 2))[None, None]
    batch = {"shape": [(100, 190)], "polygons": [labels], "ignore_tags": [[False] * 5 + [True]]}
    representer = SegDetectorRepresenter(**options)
    points = Grid({"shrink_ratio": [0.4], "grow_ratio": [0.5, 1.5]}, [0.2, 0.5], [0.3, 0.5, 0.7]).points()
    tallies = [make_tally(representer, measurer, points) for measurer in (QuadMeasurer(), UsersMeasurer())]
    assert list(map(type, tallies)) == [CountTally, MeasurerTally]
    for tally in tallies:
        tally.add(batch, pred)
        tally.add(batch, pred * 0.8)
    counted, measured = (tally.scores() for tally in tallies)
    assert counted == measured and len({scores["fmeasure"] for scores in counted.values()}) > 2


def choose(rows):
    grid = Grid({"grow_ratio": [1.5]}, list(range(len(rows))), list(range(len(rows[0]))))
    return grid.choose({point: rows[point.thresh][point.box_thresh] for point in grid.points()})[2:]


def test_the_choice_is_near_the_peak_and_amid_good_neighbours():
    assert choose([[0.78, 0.78, 0.79, 0.5], [0.78, 0.78, 0.80, 0.5], [0.70, 0.70, 0.70, 0.5]]) == (1, 2)
    assert choose([[0.80, 0.80, 0.80, 0.5, 0.801, 0.5]] * 3)[1] in (0, 1)
    assert choose([[0.79, 0.79, 0.79], [0.79, 0.80, 0.79], [0.79, 0.79, 0.80]]) == (1, 1)


def test_the_grid_has_the_experiments_own_setting():
    point = Point.of(SegDetectorRepresenter(thresh=0.05, box_thresh=0.99, polygon=True))
    assert point == ("grow_ratio", 2.0, 0.05, 0.99) and point in Grid.including(point).points()


@pytest.mark.parametrize(
    ("resizing", "expected"),
    [
        (Resize(Size(height=1024)), ["Resize", {"height": 1280}]),
        (Resize(Size(1280, 736)), ["Resize", {"width": 1600, "height": 928}]),
        (Resize(Size(640, "keep-aspect-ratio")), ["Resize", {"width": 800, "height": "keep-aspect-ratio"}]),
        (Resize(2), ["Resize", 2.5]),
        (Resize(512), ["Resize", 640]),
        (ShortSide(512), ["ShortSide", 640]),
    ],
)
def test_each_way_to_give_a_size_is_scaled(resizing, expected):
    assert as_written(scale_resizing(resizing, 1.25)) == expected


@pytest.mark.parametrize(("best_size", "last_size"), [(640, 896), (1024, 1024)])
def test_the_search_for_a_size_ends_past_the_best_or_says_that_it_could_go_on(caplog, best_size, last_size):
    class KnownSearch(Search):
        def score(self, resizing, grid):
            return {key: {"fmeasure": 1 - abs(resizing.size - best_size) / 2000} for key in grid.points()}

    caplog.set_level("INFO", "labrig")
    point = Point.of(SegDetectorRepresenter())
    start = Outcome(ShortSide(512), point, {"fmeasure": 0.6})
    outcomes = KnownSearch(*[None] * 6).climb(start, SIZE_LADDERS[0], Grid.including(point))
    assert outcomes[-1].resizing == ShortSide(last_size)
    assert ("still rises at short side 1024" in caplog.text) == (best_size == last_size)
