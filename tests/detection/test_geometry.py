import logging

import cv2
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from concern.imaging.geometry import area, distance_to_outline, perimeter
from concern.seeding import generator
from data.dataset import ProcessedDataset
from data.detection.augment import AugmentDetectionData
from data.detection.augmenters import Affine, Fliplr, Flipud, GaussianBlur, Resize, Rot90, Size
from data.detection.collation import collate
from data.detection.crop import RandomCropData, RandomWindow
from data.detection.sample import MakeICDARData
from data.detection.targets import MakeBorderMap, MakeSegDetectionData
from data.processes.colour import ColorJitter, RandomBlur
from data.processes.normalize import NormalizeImage
from structure.backbones.deformable import deformable_conv
from structure.backbones.slim import SlimBackbone
from structure.detection.decoder import SegDetector
from structure.detection.icdar import match
from structure.detection.losses import weights_of_hardest
from structure.detection.measurer import QuadMeasurer
from structure.detection.model import SegDetectorModel
from structure.detection.representer import SegDetectorRepresenter

POLYGONS = st.lists(st.tuples(st.integers(-20, 90), st.integers(-20, 90)), min_size=1, max_size=7)
AUGMENT = AugmentDetectionData(
    [
        Fliplr(0.5),
        Affine(rotate=(-20, 20), shear=(-5, 5)),
        Resize((0.7, 2.0)),
        Flipud(0.5),
        Rot90(),
        GaussianBlur((0, 0.5)),
    ]
)
TARGETS = [MakeICDARData(), MakeSegDetectionData(), MakeBorderMap(), NormalizeImage()]


def box(left, top, right, bottom):
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


class Page(ProcessedDataset):
    """White ink exactly where the first label is."""

    def __init__(self, processes, polygons=None, text="word", size=(120, 200)):
        super().__init__(processes)
        self.polygons, self.text, self.size = polygons or [box(60, 40, 140, 70)], text, size

    def __len__(self):
        return 1

    def load(self, index):
        image = np.zeros((*self.size, 3), np.uint8)
        image[40:70, 60:140] = 255
        return {
            "image": image,
            "filename": "a.png",
            "lines": [{"poly": p, "text": self.text} for p in self.polygons],
        }


@given(st.integers(0, 10**6), st.sampled_from([RandomCropData((160, 128)), RandomWindow((160, 128))]))
def test_polygons_follow_their_pixels(seed, crop):
    sample = Page([AUGMENT, crop, MakeICDARData()]).draw_sample(0, generator(seed))
    assert sample["image"].shape == (128, 160, 3)
    ys, xs = np.nonzero(sample["image"][..., 0] > 127)
    labelled = shapely.union_all([shapely.Polygon(polygon) for polygon in sample["polygons"]])
    assert shapely.contains_xy(labelled.buffer(1), xs + 0.5, ys + 0.5).all()
    assert len(xs) == pytest.approx(labelled.area, rel=0.05, abs=40)


def test_geometry_is_one_warp_unless_a_users_process_looks_between(monkeypatch):
    warps, seen, warp = [], [], cv2.warpAffine
    monkeypatch.setattr(cv2, "warpAffine", lambda *arguments: warps.append(1) or warp(*arguments))
    sample = Page([AUGMENT, RandomCropData((64, 64))])[0]
    assert len(warps) == 1
    assert "rng" not in sample

    def look(sample):
        seen.append((type(sample["image"]), type(sample["rng"])))
        return sample

    Page([AUGMENT, look, RandomCropData((64, 64))])[0]
    assert seen == [(np.ndarray, np.random.Generator)]


def test_only_resize_leaves_polygons_and_rounds_the_width_up():
    resize = AugmentDetectionData([Resize(Size(height=64))], only_resize=True, keep_ratio=True)
    sample = Page([resize, MakeICDARData()])[0]
    assert (sample["image"].shape, sample["shape"].tolist()) == ((64, 128, 3), [120, 200])
    assert sample["polygons"][0].tolist() == box(60, 40, 140, 70).tolist()


@given(POLYGONS.filter(lambda points: len(points) >= 3))
def test_measures_agree_with_shapely(points):
    polygon, ring, grid = np.array(points), shapely.LineString([*points, points[0]]), range(0, 80)
    assert area(polygon) == pytest.approx(shapely.Polygon([*points, points[0]]).area)
    assert perimeter(polygon) == pytest.approx(ring.length)
    expected = shapely.distance(ring, shapely.points(*np.meshgrid(grid, grid)))
    np.testing.assert_allclose(distance_to_outline(polygon, grid, grid), expected, atol=1e-3)
    np.testing.assert_allclose(
        distance_to_outline(polygon, grid, grid, 7).clip(0, 7), expected.clip(0, 7), atol=1e-3
    )


@given(
    st.lists(POLYGONS, min_size=1, max_size=4),
    st.sampled_from([RandomCropData((64, 64)), RandomWindow((64, 64))]),
)
def test_any_polygons_give_sound_targets(polygons, crop):
    sample = Page([AUGMENT, crop, *TARGETS], polygons, size=(80, 80))[0]
    assert set(np.unique(sample["gt"])) | set(np.unique(sample["mask"])) <= {0, 1}
    assert 0.299 < sample["thresh_map"].min() <= sample["thresh_map"].max() < 0.701


def test_a_batch_of_ignored_text_and_odd_sizes_has_a_finite_loss():
    batch = collate([Page(TARGETS, text="###", size=size)[0] for size in ((120, 200), (90, 150))])
    model = SegDetectorModel(SlimBackbone(), SegDetector((16, 32, 48, 64), 16, adaptive=True, serial=True))
    terms, maps = model(batch)
    sum(terms.values()).backward()
    assert maps["binary"].shape == (2, 1, 120, 200)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_sigmoid_and_loss_stay_in_full_precision():
    model = SegDetectorModel(SlimBackbone(), SegDetector((16, 32, 48, 64), 16, adaptive=True, k=50))
    with torch.autocast("cpu", torch.bfloat16):
        terms, maps = model(collate([Page(TARGETS)[0]] * 2))
    assert {one.dtype for one in [*terms.values(), *maps.values()]} == {torch.float32}


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), st.integers(0, 20))
def test_hard_negatives_are_the_top_k_even_with_ties(values, count):
    losses, count = torch.tensor(values).float(), min(count, len(values))
    weights = weights_of_hardest(losses, torch.tensor(float(count)))
    assert (losses * weights).sum().item() == pytest.approx(losses.topk(count).values.sum().item(), abs=1e-4)


def test_matching_follows_the_protocol():
    truths = [box(0, 0, 10, 10), box(20, 0, 30, 10), box(40, 0, 60, 10)]
    bow_tie = np.array([[0, 20], [10, 30], [10, 20], [0, 30]])
    found = [box(0, 0, 10, 9), box(0, 0, 10, 10), box(20, 0, 30, 5), box(42, 2, 50, 8), bow_tie]
    matching = match(truths, [False, False, True], found)
    assert (matching.matched, matching.missed, matching.false_positives, matching.invalid) == (
        [(0, 0)],
        [1],
        [1, 2],
        1,
    )


def test_the_best_regions_are_kept_and_mapped_to_the_original(caplog):
    pred = torch.zeros(1, 1, 64, 64)
    for row, probability in enumerate([0.7, 1.0, 0.85]):
        pred[..., 20 * row + 4 : 20 * row + 12, 8:56] = probability
    (regions,), (scores,) = SegDetectorRepresenter(max_candidates=2).represent({"shape": [(128, 256)]}, pred)
    assert scores[0] > scores[1]
    assert np.mean(regions, axis=1) == pytest.approx(np.array([[31.5, 27.5], [31.5, 47.5]]) * [4, 2], abs=1)
    assert "kept the best 2 of 3" in caplog.text


def test_images_of_mixed_sizes_get_the_maps_that_they_get_alone():
    samples = [Page(TARGETS, size=size)[0] for size in ((120, 200), (90, 150))]
    model = SegDetectorModel(SlimBackbone(), SegDetector((16, 32, 48, 64), 16)).eval()
    together, alone = model(collate(samples), training=False), model(collate(samples[1:]), training=False)
    assert torch.equal(together[1, :, :90, :150], alone[0])


def test_a_bow_tie_is_masked_and_the_rest_kept():
    sample = Page(TARGETS, [box(60, 40, 140, 70), [[0, 0], [50, 40], [50, 0], [0, 20]]])[0]
    assert (sample["ignore_tags"].tolist(), sample["mask"][20, 45], sample["gt"][0, 55, 100]) == (
        [False, True],
        0,
        1,
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_a_deformable_convolution_moved_by_whole_pixels_is_a_shifted_plain_one(stride):
    x, weight = torch.randn(2, 3, 9, 8), torch.randn(4, 3, 3, 3)
    plain = torch.nn.functional.conv2d(x, weight, stride=stride, padding=1)
    steering = torch.zeros(2, 27, *plain.shape[2:])
    steering[:, 1:18:2] = stride
    moved = deformable_conv(x, steering, weight, stride)
    torch.testing.assert_close(moved[..., :-1], plain[..., 1:] / 2, atol=1e-4, rtol=0)


def test_colour_changes_keep_grey_grey_and_blur_softens_edges():
    jittered = Page([ColorJitter(brightness=0.5, contrast=0.5, hue=0.5)]).draw_sample(0, generator(1))[
        "image"
    ]
    assert np.ptp(jittered, axis=2).max() <= 1
    assert not np.array_equal(jittered, Page([])[0]["image"])
    assert 0 < Page([RandomBlur(p=1, sigma=(1, 1))])[0]["image"][39, 100, 0] < 128


@pytest.mark.parametrize(
    ("probability", "left", "cause"),
    [
        (0.1, 8, "no region above"),
        (0.45, 8, "best scoring 0.45 against box_thresh 0.6"),
        (0.9, 40, "No candidate fits"),
    ],
)
def test_a_score_of_zero_is_explained(caplog, probability, left, cause):
    pred = torch.zeros(1, 1, 64, 64)
    pred[..., 0:12, left : left + 20] = probability
    batch = {"shape": [(64, 64)], "polygons": [[box(2, 0, 33, 16)]], "ignore_tags": [[False]]}
    raws = [QuadMeasurer().validate_measure(batch, SegDetectorRepresenter().represent(batch, pred))]
    assert QuadMeasurer().gather_measure(raws, logging.getLogger())["fmeasure"] == 0
    assert cause in caplog.text
    assert QuadMeasurer().breakdown(raws)["box_thresh 0.4"]["fmeasure"] == (probability == 0.45)
