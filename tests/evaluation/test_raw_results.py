"""A measurer that returns a tuple of two."""

import numpy as np
import pytest
import torch
from torch import nn

import labrig
from concern.config import Configurable
from tests.support import log

INPUTS = torch.tensor([[1.0], [2.0], [4.0], [8.0], [16.0]])
TRUE_ERROR = INPUTS.mean().item()  # The model gives its input back, and each target is twice that.


class Pairs:
    def validate_measure(self, batch, output):
        return output[:, 0], batch[1][:, 0]

    def gather_measure(self, raws, logger):
        return {"mae": torch.cat([raw[0] - raw[1] for raw in raws]).abs().mean()}


class WithInterested:
    """Given whole tuples, its mean would silently include the second items."""

    def validate_measure(self, batch, output):
        return (output - batch[1]).abs().mean().item(), 100.0

    def gather_measure(self, raws, logger):
        return {"mae": np.mean(raws)}


class FailsOnTuples(WithInterested):
    def gather_measure(self, raws, logger):
        return {"mae": sum(raws) / len(raws)}


class IgnoresRaws(WithInterested):
    def gather_measure(self, raws, logger):
        return {"mae": len(raws)}


class NestedPair:
    """Given whole tuples, it would broadcast the second item against the first, and halve the error."""

    def validate_measure(self, batch, output):
        return [output.numpy(), batch[1].numpy()], output.numpy()

    def gather_measure(self, raws, logger):
        return {"mae": np.mean([np.abs(predictions - targets).mean() for predictions, targets in raws])}


class SumsItsRaws:
    def validate_measure(self, batch, output):
        return (output - batch[1]).abs().numpy(), output.numpy()

    def gather_measure(self, raws, logger):
        return {"mae": np.mean([np.sum(raw) / len(INPUTS) for raw in raws])}


class Declared(WithInterested):
    returns_interested = True


class InDBStyle(WithInterested, Configurable):
    pass


class PairsInDBStyle(Pairs, Configurable):
    returns_interested = False


class Keeping:
    def visualize(self, batch, output, interested):
        self.interested = interested
        return {}


def train(measurer, visualizer=None):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    loader = {"dataset": list(zip(INPUTS, 2 * INPUTS, strict=True)), "batch_size": 5}
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 0}}
    builder = {"model": model, "loss": "MSELoss"}
    experiment = {
        "structure": {"builder": builder, "measurer": measurer, "visualizer": visualizer},
        "train": {"data_loader": loader, "scheduler": scheduler, "steps": 1},
        "validation": {"data_loaders": {"dev": loader}, "visualize": bool(visualizer)},
    }
    return labrig.load(experiment).train()


@pytest.mark.parametrize("measurer", [Pairs, PairsInDBStyle])
def test_predictions_and_targets_reach_gather_measure_whole(project, measurer):
    visualizer = Keeping()
    result = train(measurer, visualizer)
    assert result.scores["dev"]["mae"] == pytest.approx(TRUE_ERROR)
    assert torch.equal(visualizer.interested, INPUTS)
    assert ("`returns_interested = True` would" in log(result.folder)) == (measurer is Pairs)


@pytest.mark.parametrize("measurer", [Declared, InDBStyle])
def test_a_declared_second_item_goes_to_the_visualizer(project, measurer):
    visualizer = Keeping()
    assert train(measurer, visualizer).scores["dev"]["mae"] == pytest.approx(TRUE_ERROR)
    assert visualizer.interested == 100


def test_a_nested_pair_gives_the_true_error_once_it_is_declared(project):
    measurer = NestedPair()
    measurer.returns_interested = True
    assert train(measurer).scores["dev"]["mae"] == pytest.approx(TRUE_ERROR)


@pytest.mark.parametrize(
    ("measurer", "visualizer"),
    [
        (WithInterested, None),
        (FailsOnTuples, None),
        (IgnoresRaws, Keeping),
        (NestedPair, None),
        (SumsItsRaws, None),
    ],
)
def test_an_undeclared_second_item_is_refused_before_the_first_step(project, measurer, visualizer):
    with pytest.raises(labrig.InputError, match="`returns_interested = True`"):
        train(measurer, visualizer)
    assert not list(project.glob("workspace/*/version_*"))
