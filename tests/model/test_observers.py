"""In quantization-aware training, only the training data decides the ranges."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import labrig


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_validation_teaches_the_observers_nothing(project):
    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    plain = copy.deepcopy(model)
    inputs = torch.randn(8, 4)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for batch in inputs.split(4):
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(batch), batch).backward()
        optimizer.step()

    def loader(rows):
        return {"dataset": [(row, row) for row in rows], "batch_size": 4, "shuffle": False}

    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 0.1}}
    result = labrig.load(
        {
            "name": "aware",
            "structure": {"builder": {"model": model, "loss": "MSELoss"}},
            "train": {"data_loader": loader(inputs), "scheduler": scheduler, "steps": 2},
            "validation": {"data_loaders": {"dev": loader(50 * inputs)}, "interval": 1},
        }
    ).train()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    plain.apply(quantization.disable_observer)
    expected = nn.functional.mse_loss(plain(50 * inputs), 50 * inputs).item()
    assert result.scores["dev"]["loss"] == pytest.approx(expected)
