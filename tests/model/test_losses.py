import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.utils.data import TensorDataset

import labrig
from tests.support import needs_muon, only_mistake, train


def tokens():
    """Sequences of which 1, 0, 9 and 4 tokens count."""
    torch.manual_seed(0)
    targets = torch.randint(3, (4, 9))
    targets[torch.arange(9) >= torch.tensor([[1], [0], [9], [4]])] = -100
    return TensorDataset(torch.randn(4, 2, 9), targets)


def experiment(net, loss, **train):
    loader = {"dataset": tokens(), "batch_size": 1}
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 1}}
    return {
        "structure": {"builder": {"model": net, "loss": loss}},
        "train": {"data_loader": loader, "scheduler": scheduler, "steps": 1, **train},
        "validation": {"data_loaders": {"dev": loader}},
    }


@pytest.mark.parametrize("weight", [None, [1, 5, 2]])
def test_accumulation_and_validation_equal_one_large_batch_of_tokens(project, weight):
    net, plain = nn.Conv1d(2, 3, 1), nn.Conv1d(2, 3, 1)
    plain.load_state_dict(net.state_dict())
    result = labrig.load(
        experiment(net, {"class": "CrossEntropyLoss", "weight": weight}, accumulate=4)
    ).train()
    (x, targets), loss = tokens().tensors, nn.CrossEntropyLoss(weight and torch.tensor(weight).float())
    first = loss(plain(x), targets)
    first.backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert [row["loss"] for row in result.history if row["split"] == "train"] == pytest.approx([first.item()])
    assert result.scores["dev"]["loss"] == pytest.approx(loss(plain(x), targets).item())


def test_a_safetensors_file_without_its_tied_copies_is_scored(project):
    def tied():
        net = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Conv1d(3, 3, 1), nn.Conv1d(3, 3, 1))
        net[2].weight = net[1].weight
        return net

    net, loss = tied(), {"class": "CrossEntropyLoss", "weight": [1, 5, 2]}
    result = labrig.load(experiment(net, loss, accumulate=4)).train()
    save_model(net, "tied.safetensors")
    again = labrig.load(experiment(tied(), loss), {"validation.resume": "tied.safetensors"}).evaluate()
    assert again.scores == result.scores


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lbfgs_gets_its_closure(project, accumulate):
    torch.manual_seed(0)
    x, y, net, plain = torch.randn(8, 3), torch.randn(8, 1), nn.Linear(3, 1), nn.Linear(3, 1)
    plain.load_state_dict(net.state_dict())
    loader = {"dataset": TensorDataset(x, y), "batch_size": 8 // accumulate, "shuffle": False}
    scheduler = {"optimizer": "LBFGS", "optimizer_args": {"max_iter": 2}}
    settings = {"data_loader": loader, "scheduler": scheduler, "steps": 2, "accumulate": accumulate}
    labrig.load({"structure": {"builder": {"model": net, "loss": "MSELoss"}}, "train": settings}).train()
    optimizer = torch.optim.LBFGS(plain.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(plain(x), y)
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.scheduler={optimizer: Adam, optimizer_args: {betas: [0.9]}}", "a list of 2"),
        ("structure.builder.loss={class: MSELoss, reduction: avg}", "there is no reduction `avg`"),
        ("structure.builder.loss={class: CrossEntropyLoss, label_smoothing: 10}", "from 0 to 1"),
    ],
)
def test_the_check_finds_arguments_that_torch_would_trip_over(project, override, message):
    assert message in only_mistake("points.yaml", override)


@pytest.mark.parametrize(
    "scheduler",
    [
        "{optimizer: SparseAdam}",
        pytest.param("{optimizer: Muon}", marks=needs_muon),
        "{optimizer: Adam, parameter_groups: {last: {betas: [0.9]}}}",
        "{learning_rate: {class: BuiltinLearningRate, klass: OneCycleLR, kwargs: {max_lr: [1, 2]}}}",
    ],
)
def test_an_optimizer_that_cannot_take_a_step_is_refused_with_its_place(project, scheduler):
    with pytest.raises(labrig.InputError, match=r"^\S+.*: train\.scheduler: .*; change "):
        train("train.scheduler.optimizer_args=null", f"train.scheduler={scheduler}")
    assert not list(project.glob("workspace/*/version_*"))
