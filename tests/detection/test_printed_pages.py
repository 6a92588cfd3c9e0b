"""The parts of the `receipts_best` recipe."""

import pytest
import torch

from data.detection.emphasis import EmphasizeMask
from data.detection.sample import MakeICDARData
from data.detection.targets import MakeSegDetectionData
from structure.backbones.ink import ink_of
from structure.detection.losses import BCEDiceLoss
from tests.detection.test_geometry import Page, box
from tests.detection.test_recipes import write_pages
from tests.support import train


def printed(paper, ink):
    page = torch.full((1, 3, 64, 96), paper)
    page[..., 28:36, 40:44] = ink
    return page


@pytest.mark.parametrize(("paper", "ink"), [(0.5, -0.5), (0.5, 0.2), (-0.1, -0.4)])
def test_paper_of_any_shade_is_blank_and_faded_ink_is_strong(paper, ink):
    found = ink_of(printed(paper, ink))
    assert found[..., 28:36, 40:44].min() > 0.59
    assert (found.abs() > 1e-5).sum() == 3 * 8 * 4


def test_the_grain_of_blank_paper_stays_faint():
    assert ink_of(printed(0.5, 0.49)).max() < 0.05


@pytest.mark.parametrize("floats", [False, True])
def test_short_regions_and_gaps_weigh_more_unless_cut_or_ignored(floats):
    line, neighbour, digit = box(30, 10, 90, 26), box(96, 10, 160, 26), box(100, 50, 108, 66)
    cut, too_small = box(0, 90, 8, 106), box(150, 90, 153, 106)
    targets = [MakeICDARData(), MakeSegDetectionData(min_text_size=5), *[dict] * floats, EmphasizeMask()]
    mask = Page(targets, [line, neighbour, digit, cut, too_small])[0]["mask"]
    assert [mask[18, 60], mask[18, 93], mask[58, 104], mask[98, 4], mask[98, 151]] == [1, 2, 4, 1, 0]
    assert mask[58, 40] == 1


def test_the_loss_follows_the_masks_weights_and_shows_divergence():
    binary = torch.full((1, 1, 1, 3), 0.5, requires_grad=True)
    batch = {"gt": torch.ones(1, 1, 1, 3), "mask": torch.tensor([[[0.0, 1.0, 4.0]]])}
    sum(BCEDiceLoss()({"binary": binary}, batch).values()).backward()
    ignored, plain, heavy = binary.grad.flatten().tolist()
    assert (ignored, heavy) == (0, pytest.approx(4 * plain)) and plain < 0
    assert sum(BCEDiceLoss()({"binary": binary * torch.nan}, batch).values()).isnan()


def test_the_recipe_learns_ones_own_pages(project):
    write_pages("pages")
    own = [
        f"{data}.{key}={value}"
        for data in ("train_data", "test_data")
        for key, value in (("image_dir", "pages"), ("label_dir", "null"), ("points", "null"))
    ]
    small = [
        "train_data.processes.0.augmenter_args=[]",
        "train_data.processes.1.size=[128, 96]",
        "test_data.processes.0.augmenter_args=[[Resize, 1.0]]",
        "train.scheduler.learning_rate.steps=5",
        "train.data_loader.batch_size=2",
        "train.steps=60",
    ]
    result = train(*own, *small, file="receipts_best")
    assert result.scores["test"]["fmeasure"] > 0.3
