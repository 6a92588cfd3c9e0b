"""torchmetrics' MeanAveragePrecision with other limits on the detections than COCO's."""

import sys
from types import SimpleNamespace

import pytest
import torch

import labrig

pytest.importorskip("pycocotools")

FIRST, SECOND, NOTHING = [0, 0, 40, 40], [50, 0, 40, 40], [0, 50, 40, 40]
# Class 1 is found by its fourth detection, class 2 by its first, and class 3 is not in the image.
FOUND = {
    "boxes": torch.tensor([NOTHING, NOTHING, NOTHING, FIRST, SECOND, NOTHING]).float(),
    "scores": torch.linspace(0.9, 0.4, 6),
    "labels": torch.tensor([1, 1, 1, 1, 2, 3]),
}
TRUTH = {"boxes": torch.tensor([FIRST, SECOND]).float(), "labels": torch.tensor([1, 2])}


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch, training):
        return (0 * self.weight, [FOUND]) if training else [FOUND]


class OneImage(list):
    def collate(self, samples):
        return torch.zeros(1), [TRUTH]


@pytest.mark.filterwarnings("ignore:Encountered more than")
@pytest.mark.parametrize(
    ("limits", "first_class"), [([1, 2, 3], 0), ([1, 2, 300], 1 / 4), ([1, 2, 100], 1 / 4)]
)
def test_map_is_taken_at_the_largest_limit(project, monkeypatch, limits, first_class):
    from torchmetrics.detection import mean_ap

    # torchmetrics needs torchvision only to convert boxes, and these are in COCO's format already.
    operators = SimpleNamespace(box_convert=lambda boxes, **formats: boxes)
    monkeypatch.setitem(sys.modules, "torchvision.ops", operators)
    monkeypatch.setattr(mean_ap, "_TORCHVISION_AVAILABLE", True)
    metric = mean_ap.MeanAveragePrecision("xywh", max_detection_thresholds=limits, class_metrics=True)
    loader = {"dataset": OneImage([0]), "batch_size": 1}
    experiment = {
        "name": "run",
        "structure": {"builder": {"model": Detector()}, "measurer": metric},
        "train": {"data_loader": loader, "steps": 1, "scheduler": {"optimizer": "SGD"}},
        "validation": {"data_loaders": {"dev": loader}},
    }
    scores = labrig.load(experiment).train().scores["dev"]
    assert scores["map"] == pytest.approx((first_class + 1) / 2)
    assert [scores["map_per_class_0"], scores["map_per_class_1"]] == pytest.approx([first_class, 1])
    assert scores["map_per_class_mean"] == pytest.approx(scores["map"])
