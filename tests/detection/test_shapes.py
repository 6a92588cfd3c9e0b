"""Properties of regions on their way from labels to targets, and from maps back to regions."""

import json

import cv2
import numpy as np
import pytest
import shapely
import torch

from concern.errors import InputError
from concern.imaging.geometry import offset, shrink_distance
from data.dataset import run_processes
from data.detection.augment import AugmentDetectionData
from data.detection.augmenters import Affine, Resize, ShortSide, Size
from data.detection.crop import RandomCropData, RandomWindow
from data.detection.formats.annotations import read_annotations
from data.detection.formats.labelme import read_labelme
from data.detection.sample import MakeICDARData
from data.detection.targets import MakeSegDetectionData, margin
from experiment.config import ExperimentConfig
from structure.detection.representer import SegDetectorRepresenter
from tests.detection.test_geometry import box
from tests.support import only_mistake, write


def iou(one, other):
    one, other = shapely.Polygon(one), shapely.Polygon(other)
    return (one & other).area / (one | other).area


def arc(radius, height, start, end, centre=(400, 400)):
    angles = np.linspace(start, end, 12)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return np.vstack([circle * (radius + height), circle[::-1] * radius]) + centre


def regions_in(probability, **options):
    batch, pred = {"shape": [probability.shape]}, torch.as_tensor(probability)[None, None]
    return SegDetectorRepresenter(**options).represent(batch, pred)[0][0]


def round_trip(outline, ratio, **options):
    sample = {"image": np.zeros((800, 800, 3), np.uint8), "polygons": [outline], "ignore_tags": [False]}
    (region,) = regions_in(MakeSegDetectionData(shrink_ratio=ratio)(sample)["gt"][0], **options)
    return iou(region, outline)


def test_the_margin_of_any_rectangle_is_found_from_its_kernel():
    for width, height, ratio in np.random.default_rng(0).uniform((1, 1, 0.05), (2000, 99, 0.95), (200, 3)):
        distance = margin(box(0, 0, width, height), ratio)
        across, down = width - 2 * distance, height - 2 * distance
        assert shrink_distance(across * down, 2 * (across + down), ratio) == pytest.approx(distance)


@pytest.mark.parametrize("polygon", [False, True])
@pytest.mark.parametrize(("ratio", "least"), [(0.4, 0.65), (0.6, 0.8)])
def test_words_and_lines_at_any_angle_come_back(ratio, least, polygon):
    rng = np.random.default_rng(0)
    for length in np.geomspace(30, 760, 20):
        line = cv2.boxPoints(
            ((400, 400), (length, rng.uniform(24, 60)), rng.choice([0, rng.uniform(0, 180)]))
        )
        assert round_trip(line, ratio, shrink_ratio=ratio, polygon=polygon) > least


def test_curved_lines_come_back():
    for radius, height, angle in np.random.default_rng(0).uniform((80, 30, 1), (300, 70, 4), (15, 3)):
        assert round_trip(arc(radius, height, 0, angle), 0.4, shrink_ratio=0.4, polygon=True) > 0.75


def test_a_line_whose_kernel_is_thinner_than_dbs_least_is_kept():
    assert round_trip(box(20, 40, 720, 54), 0.4, shrink_ratio=0.4) > 0.75


@pytest.mark.parametrize(
    "name", ["quickstart", "receipts", "receipts_best", "icdar2015", "icdar2015_cpu", "total_text", "td500"]
)
def test_each_recipe_undoes_its_own_shrinking(name):
    config = ExperimentConfig(name)
    processes = config.settings.at_path("train.data_loader.dataset.processes")
    (shrinker,) = [
        config.construction.build(one) for one in processes if one.component is MakeSegDetectionData
    ]
    assert config.settings.at_path("structure.representer.shrink_ratio") == shrinker.shrink_ratio


def test_a_grow_ratio_over_a_recipe_brings_dbs_formula_back(project):
    config = ExperimentConfig(
        write("mine.yaml", "import: [receipts]\nstructure: {representer: {grow_ratio: 1.2}}")
    )
    representer = config.construction.build(config.settings.structure.representer)
    assert representer.margin(100, 50) == pytest.approx(2.4)
    write("both.yaml", "import: [receipts]\nstructure: {representer: {grow_ratio: 1, shrink_ratio: 0.5}}")
    assert "clashes" in only_mistake("both.yaml")


@pytest.mark.parametrize("polygon", [False, True])
def test_holes_are_no_regions_but_a_word_inside_a_frame_is(polygon):
    rng = np.random.default_rng(0)
    for _ in range(20):
        probability = np.zeros((120, 300), np.float32)
        probability[20:100, 20:280] = 0.95
        for left, top, side in rng.integers((22, 22, 1), (268, 88, 9), (6, 3)):
            probability[top : top + side, left : left + side] = 0.28
        assert len(regions_in(probability, polygon=polygon, box_thresh=0)) == 1
    probability[30:90, 30:270], probability[50:70, 100:200] = 0, 0.95
    assert len(regions_in(probability, polygon=polygon, box_thresh=0)) == 2


TURN = AugmentDetectionData([Affine(rotate=(-30, 30), scale=(0.6, 1.2))])


@pytest.mark.parametrize(
    "moves",
    [
        [],
        [TURN],
        [RandomCropData((320, 200), min_crop_side_ratio=1)],
        [TURN, RandomCropData((320, 200))],
        [RandomWindow((320, 150))],
        [TURN, RandomWindow((150, 150))],
    ],
)
def test_the_kernel_of_tilted_text_stays_on_it_at_any_edge(moves):
    rng, kernels = np.random.default_rng(0), 0
    for _ in range(40):
        word = cv2.boxPoints((rng.uniform(0, 200, 2), rng.uniform((100, 24), (300, 40)), rng.uniform(0, 180)))
        image = cv2.fillPoly(np.zeros((200, 200, 3), np.uint8), [word.round().astype(np.int32)], (255,) * 3)
        sample = {"image": image, "lines": [{"poly": word, "text": "a"}]}
        sample = run_processes(
            [*moves, MakeICDARData(), MakeSegDetectionData(), lambda one: one], sample, rng
        )
        assert sample["image"][sample["gt"][0] > 0].all()
        kernels += sample["gt"].any()
    assert kernels > 30


def test_a_curve_that_leaves_and_returns_gives_two_kernels_and_ignored_text_is_masked_where_it_is():
    polygons = [arc(80, 30, 0, np.pi, (150, 140)), cv2.boxPoints(((0, 60), (200, 20), 30))]
    sample = {"image": np.zeros((200, 300, 3), np.uint8), "polygons": polygons, "ignore_tags": [False, True]}
    sample = MakeSegDetectionData()(sample)
    assert sample["ignore_tags"].tolist() == [False, False, True]
    assert (sample["mask"][60, 2], sample["mask"][30, 2]) == (0, 1)


@pytest.mark.parametrize("angle", [0, 30, 90])
def test_a_region_with_narrow_places_is_one_kernel_no_wider_than_its_pieces(angle):
    heights = {-200: 20, -90: 20, -80: 5, -60: 5, -50: 20, 60: 20, 70: 3, 90: 3, 100: 20, 200: 20}
    edge = np.array(list(heights.items()))
    turn = cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2]
    outline = np.vstack([edge * (1, -1), edge[::-1]]) @ turn + 400
    sample = {"image": np.zeros((800, 800, 3), np.uint8), "polygons": [outline], "ignore_tags": [False]}
    target = np.asarray(MakeSegDetectionData()(sample)["gt"][0], np.uint8)
    assert len(regions_in(target.astype(np.float32))) == 1
    pieces = offset(outline, -margin(outline, 0.4))
    kernel_box, pieces_box = (
        cv2.boxPoints(cv2.minAreaRect(points)) for points in (cv2.findNonZero(target), np.vstack(pieces))
    )
    assert len(pieces) == 3 and iou(kernel_box, pieces_box) > 0.9


RESIZES = [
    AugmentDetectionData([ShortSide(736)], only_resize=True),
    AugmentDetectionData([Resize(Size(height=736))], only_resize=True, keep_ratio=True),
    AugmentDetectionData([Resize(Size(height=736, width="keep-aspect-ratio"))]),
]


def resized(process, width, height):
    sample = {"image": np.zeros((height, width, 3), np.uint8), "lines": [], "filename": "strip.png"}
    return run_processes([process], sample, np.random.default_rng(0))["image"].shape[1::-1]


@pytest.mark.parametrize("process", RESIZES)
def test_a_strip_is_enlarged_only_so_far_and_keeps_its_shape(process):
    assert resized(process, 400, 100) == (2944, 736)
    assert resized(process, 2048, 16) == (8192, 64)
    assert resized(process, 32_000, 1) == (32_000, 1)


def test_an_error_in_a_process_names_the_image():
    assert resized(RESIZES[0], 16, 2048) == (64, 8192)
    with pytest.raises(InputError, match=r"strip\.png: an image was resized"):
        resized(AugmentDetectionData([Resize(15.0)]), 3000, 1)
    with pytest.raises(ZeroDivisionError) as caught:
        resized(lambda sample: 1 / 0, 4, 4)
    assert "strip.png" in caught.value.__notes__[0]


def coco_regions(parts, **keys):
    annotation = {"image_id": 1, "segmentation": [np.asarray(one).ravel().tolist() for one in parts], **keys}
    problems, document = [], {"images": [{"id": 1, "file_name": "a"}], "annotations": [annotation]}
    ((_, regions, _),) = read_annotations(json.dumps(document), "labels", problems)
    assert not problems
    return [region.polygon for region in regions]


def test_an_annotation_in_parts_is_one_truth_unless_it_is_ignored():
    parts = [box(0, 0, 30, 10), box(90, 0, 120, 10), box(40, 0, 80, 10)]
    (line,) = coco_regions(parts)
    assert (len(line), iou(line, box(0, 0, 120, 10))) == (4, pytest.approx(1))
    assert len(coco_regions(parts, iscrowd=1)) == 3
    (curve,) = coco_regions([arc(200, 30, 0, 1.4), arc(200, 30, 1.6, 3)])
    assert iou(curve, arc(200, 30, 0, 3)) > 0.9


def test_any_parts_join_into_a_sound_outline_that_holds_them():
    rng = np.random.default_rng(0)
    for _ in range(100):
        parts = [
            rng.integers(0, 4, (rng.integers(2, 6), 2)) * 5 + rng.integers(0, 6, 2) * 5 for _ in range(4)
        ]
        (outline,) = coco_regions([box(0, 0, 5, 5), *parts])
        assert shapely.Polygon(outline).is_valid
        sound = [shape for one in parts if len(one) > 2 and (shape := shapely.Polygon(one)).is_valid]
        assert shapely.covers(shapely.Polygon(outline).buffer(0.01), sound).all()


def test_a_segmentation_written_as_points_is_one_outline():
    assert [one.tolist() for one in coco_regions(box(0, 0, 9, 5))] == [box(0, 0, 9, 5).tolist()]


def test_labelmes_oriented_rectangle_keeps_its_corners():
    corners = [[10, 0], [50, 30], [44, 38], [4, 8]]
    shape = {"label": "a", "shape_type": "oriented_rectangle", "points": corners}
    (region,), _ = read_labelme(json.dumps({"shapes": [shape]}), "a.json", [])
    assert region.polygon.tolist() == corners
