"""Against what DB itself computes."""

import json
import runpy
from functools import partial

import cv2
import numpy as np
import pytest
import shapely
import torch

from data.detection.targets import MakeBorderMap, MakeSegDetectionData
from data.processes.normalize import NormalizeImage
from experiment.model.weights import load_strictly
from structure.backbones import resnet
from structure.backbones.mobilenet import mobilenet_v3_large
from structure.detection.decoder import SegDetector, SegSpatialScaleDetector
from structure.detection.losses import L1BalanceCELoss
from structure.detection.model import SegDetectorModel
from structure.detection.representer import SegDetectorRepresenter
from tests.support import command


def overlap(one, other):
    union = np.logical_or(one, other).sum()
    return np.logical_and(one, other).sum() / union if union else 1


def test_targets(shared):
    folder = shared / "reference/targets"
    cases = json.loads((folder / "cases.json").read_text())
    assert len(cases) == 12
    for name, case in cases.items():
        image = np.zeros((case["height"], case["width"], 3), np.uint8)
        sample = {"image": image, "polygons": case["polygons"], "ignore_tags": case["ignore"]}
        sample = MakeBorderMap()(MakeSegDetectionData()(sample))
        expected = np.load(folder / f"{name}.npz")
        assert overlap(sample["gt"][0], expected["gt"]) >= 0.98, name
        assert overlap(1 - sample["mask"], 1 - expected["mask"]) >= 0.98, name
        assert overlap(sample["thresh_mask"], expected["thresh_mask"]) >= 0.98, name
        errors = np.abs(sample["thresh_map"] - expected["thresh_map"])[expected["thresh_mask"] > 0]
        assert errors.sum() <= 0.01 * errors.size, name


def test_loss(shared):
    targets = [np.load(shared / f"reference/targets/ic15_img_{number}.npz") for number in (1, 2, 3, 4)]
    batch = {key: torch.tensor(np.stack([one[key] for one in targets])).float() for key in targets[0]}
    random = np.random.RandomState(0)
    binary, thresh = (torch.tensor(random.uniform(0.01, 0.99, (4, 1, 720, 1280))).float() for _ in range(2))
    maps = {"binary": binary, "thresh": thresh, "thresh_binary": (50 * (binary - thresh)).sigmoid()}
    terms = {name: term.item() for name, term in L1BalanceCELoss()(maps, batch).items()}
    assert terms == pytest.approx({"bce": 5 * 3.55944, "l1": 10 * 0.26244, "dice": 0.99715}, rel=1e-4)


MODELS = {
    "resnet18": (resnet.resnet18, None),
    "resnet50": (resnet.resnet50, None),
    "deformable_resnet18": (resnet.deformable_resnet18, None),
    "deformable_resnet50": (resnet.deformable_resnet50, None),
    "mobilenet_v3_large": (mobilenet_v3_large, None),
    "resnet18_asf_spatial": (resnet.resnet18, "scale_spatial"),
    "deformable_resnet50_asf": (resnet.deformable_resnet50, "scale_channel_spatial"),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(shared, name):
    folder = shared / "reference/models"
    make = runpy.run_path(str(folder.parent / "make_checkpoint.py"))["state_dict_for"]
    theirs = {key: one for key, one in make(folder / f"{name}.keys.json").items() if "tracked" not in key}
    backbone, attention = MODELS[name][0](), MODELS[name][1]
    decoder = partial(SegSpatialScaleDetector, attention_type=attention) if attention else SegDetector
    model = SegDetectorModel(backbone, decoder(backbone.channels, adaptive=True, k=50)).eval()
    load_strictly(model, theirs, folder)
    image = NormalizeImage()({"image": cv2.imread(str(folder / "input.png"))})["image"]
    with torch.no_grad():
        found = model({"image": image[None]}, training=False).numpy()
    assert np.abs(found - np.load(folder / f"{name}.expected.npy")).max() < 1e-3


@pytest.mark.parametrize("kind", ["boxes", "polygons"])
def test_regions(shared, kind):
    folder = shared / "reference/postprocess"
    found_count = expected_count = twins = 0
    for name, case in json.loads((folder / "expected.json").read_text()).items():
        if case[kind] is None:
            continue
        probability = cv2.imread(str(folder / f"{name}.png"), cv2.IMREAD_GRAYSCALE).astype(np.float32) / 255
        batch, pred = {"shape": [(case["height"], case["width"])]}, torch.from_numpy(probability)[None, None]
        (regions,), _ = SegDetectorRepresenter(polygon=kind == "polygons").represent(batch, pred)
        found = [shapely.Polygon(region).buffer(0) for region in regions]
        found_count, expected_count = found_count + len(found), expected_count + len(case[kind])
        for region in case[kind]:
            shape = shapely.Polygon(region["points"]).buffer(0)
            near = [one for one in found if one.intersects(shape)]
            twins += any(one.intersection(shape).area >= 0.8 * one.union(shape).area for one in near)
    assert found_count == pytest.approx(expected_count, rel=0.01)
    assert twins >= 0.99 * expected_count > 0


@pytest.mark.parametrize(
    ("truth", "results", "expected"),
    [
        ("ic15_gt", "ic15_pixellink", (1696, 2046, 2077, 0.822702)),
        ("ic15_gt", "ic15_submission", (1593, 1805, 2077, 0.820711)),
        ("totaltext_gt", "totaltext_baseline", (1553, 1932, 2214, 0.749156)),
    ],
)
def test_scores(shared, truth, results, expected):
    files = [shared / f"reference/scoring/{name}.zip" for name in (truth, results)]
    scores = json.loads(command("score", *files, "--json").stdout)
    assert [scores[key] for key in ("matched", "detections", "truths", "fmeasure")] == pytest.approx(
        expected, abs=1e-6
    )
