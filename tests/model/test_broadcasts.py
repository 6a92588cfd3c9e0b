"""Outputs are compared with their own targets, and never with those of all samples by accident."""

import copy
import logging
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import labrig
from structure.broadcasts import BroadcastError, BroadcastTrace
from tests.support import log

INPUTS = torch.randn(8, 2, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS @ torch.tensor([2.0, -1.0])

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

MISTAKES = {
    "mse_loss": functional.mse_loss,
    "huber_loss": functional.huber_loss,
    "by hand": lambda output, y: ((output - y) ** 2).mean(),
    "unreduced": lambda output, y: (y - output).abs(),
    "in two sums": lambda output, y: (output - y).square().sum(1).mean() + output.square().mean(),
    "a column of targets": lambda output, y: (output[:, 0] - y.unsqueeze(1)).square().mean(),
    "sample weights": lambda output, y: (output.square() * y).mean(),
    "stacked": lambda output, y: torch.stack([(output - y).abs().mean(), output.mean()]).sum(),
    "maps": lambda output, y: (output.view(8, 1, 1, 1) * y.view(8, 1, 1)).sum(),
    "one group": lambda output, y: (output[y > 0] - y[y > 0]).abs().mean(),
    "quantiles": lambda output, y: torch.max(0.9 * (y - output), 0.1 * (output - y)).mean(),
}
PAIRWISE = {
    "same axes": lambda output, y: (output - y[None]).abs().mean(),
    "a new axis": lambda output, y: (output[:, 0][:, None] - y).abs().mean(),
    "ranking": lambda output, y: ((output - output[:, 0]) * (y[:, None] - y).sign()).relu().mean(),
    "indexed": lambda output, y: (output - output[:, 0])[y[:, None] > y].sigmoid().mean(),
    "nearest": lambda output, y: (output - y).abs().min(1).values.mean(),
    "contrastive": lambda output, y: functional.cross_entropy(-(output - y).square(), torch.arange(8)),
    "frequencies": lambda output, y: (output * torch.arange(8)).mean(),
    "distances": lambda output, y: (output.square() + y.square()).addmm(output, y[None], alpha=-2).mean(),
    "no diagonal": lambda output, y: (output - y).fill_diagonal_(0).abs().mean(),
    "spread": lambda output, y: (output - output[:, 0]).abs().mean(),
    "two groups": lambda output, y: (output[(above := y > y.median())] - output[:, 0][~above]).relu().mean(),
    "masked": lambda output, y: (output @ output.T * (mask := y.view(8, 1) > -y)).sum() / mask.sum(),
}


@pytest.mark.parametrize("name", [*MISTAKES, *PAIRWISE])
def test_a_mean_over_all_pairs_is_told_from_a_pairwise_loss(name):
    with BroadcastTrace((INPUTS, TARGETS)) as trace:
        loss = (MISTAKES | PAIRWISE)[name](nn.Linear(2, 1)(INPUTS), TARGETS)
    with pytest.raises(BroadcastError) if name in MISTAKES else nullcontext():
        trace.require_paired(loss, "the loss")


class Regression(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, batch, training=True):
        output = super().forward(batch[0])
        return (((output - batch[1]) ** 2).mean(), output) if training else output


def fit(builder, targets=TARGETS, dev_targets=TARGETS, measurer=None, hooks=(), all_pairs=False, **settings):
    def loader(values):
        return {"dataset": list(zip(INPUTS, values, strict=True)), "batch_size": 8}

    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 0.3}}
    experiment = {
        "structure": {"builder": builder, "measurer": measurer, "all_pairs": all_pairs},
        "train": {"data_loader": loader(targets), "scheduler": scheduler, "steps": 40, **settings},
        "validation": {"data_loaders": {"dev": loader(dev_targets)}},
        "hooks": list(hooks),
    }
    return labrig.load(experiment).train()


def test_the_builders_loss_pairs_a_column_with_a_vector(project):
    result = fit({"model": nn.Linear(2, 1), "loss": "MSELoss"})
    assert result.module.weight[0].tolist() == pytest.approx([2, -1], abs=0.01)
    assert result.scores["dev"]["loss"] < 1e-4


@pytest.mark.parametrize("settings", [{}, {"compile": {"backend": "eager"}}], ids=["eager", "compiled"])
def test_a_loss_that_broadcasts_is_refused_before_the_first_update(project, settings):
    model = Regression()
    before = model.weight.clone()
    with pytest.raises(labrig.InputError, match=r"Regression broadcasts .* \(\d, 1\) against .* \(\d,\)"):
        fit({"model": model}, **settings)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("settings", [{}, {"compile": {"backend": "eager"}}], ids=["eager", "compiled"])
def test_a_mean_over_all_pairs_trains_once_it_is_declared(project, settings):
    model = Regression()
    expected = copy.deepcopy(model)
    with pytest.raises(BroadcastError, match=r"`structure\.all_pairs: true`"):
        fit({"model": model}, **settings)
    fit({"model": model}, all_pairs=True, steps=1, **settings)
    expected((INPUTS, TARGETS))[0].backward()
    torch.testing.assert_close(model.weight, expected.weight - 0.3 * expected.weight.grad)


def test_a_validation_loss_or_a_measurer_that_broadcasts_is_refused(project):
    class Errors:
        higher_is_better = False

        def validate_measure(self, batch, output):
            return (output - batch[1]).abs().mean().item()

        def gather_measure(self, raws, logger):
            return {"error": sum(raws)}

    with pytest.raises(BroadcastError, match="the loss of Regression"):
        fit({"model": Regression()}, TARGETS[:, None], steps=1)
    with pytest.raises(BroadcastError, match=r"Errors\.validate_measure"):
        fit({"model": Regression()}, TARGETS[:, None], measurer=Errors(), steps=1)


@pytest.mark.filterwarnings("always:a <library>")
def test_the_warnings_of_libraries_reach_the_log_and_the_report_once(project, monkeypatch):
    logger = logging.getLogger("some_library")
    monkeypatch.setattr(logger, "propagate", False)

    class Complaining:
        def after_step(self, trainer):
            warnings.warn("a <library> warns", stacklevel=1)
            logger.warning("a logger\n%s", "warns")
            logger.info("this is no warning")

    folder = fit(
        {"model": Regression()}, TARGETS[:, None], TARGETS[:, None], hooks=[Complaining()], steps=3
    ).folder
    report = (folder / "report.html").read_text()
    assert log(folder).count("UserWarning: a <library> warns") == report.count("a &lt;library&gt; warns") == 1
    assert log(folder).count("some_library: a logger warns") == report.count("a logger warns") == 1
    assert "no warning" not in log(folder)
