"""The device step takes tensors and gives tensors, so that a GPU never waits for the host inside it."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from concern.meters import PhaseTimer
from experiment.distributed.group import Group
from experiment.distributed.parallelism import Parallelism
from experiment.training.device_step import DeviceStep
from experiment.training.metrics import StepMetrics, Update
from experiment.training.settings import TrainSettings

CPU = torch.device("cpu")


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))

    def reads(self):
        return {"item", "tolist", "__bool__", "__float__", "__int__"}.intersection(self.names)


def stepper(fused, clip_norm=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    settings = TrainSettings(data_loader=None, scheduler=None, clip_norm=clip_norm)
    step = DeviceStep(model, settings, "fp32", CPU, Parallelism(Group()), PhaseTimer())
    return model, lambda batch: step(
        optimizer, lambda x: model(x).square().mean(), [batch, batch], [0.5, 0.5]
    )


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_a_fused_step_reads_no_value_and_runs_the_same_operations_when_it_skips(clip_norm):
    model, step = stepper(fused=True, clip_norm=clip_norm)
    sound, spoilt = torch.randn(8, 2), torch.full((8, 2), torch.nan)
    step(sound)  # makes the optimizer's state
    with Calls() as taken:
        first = step(sound)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with Calls() as skipped:
        second = step(spoilt)
    assert (bool(first.skipped), bool(second.skipped)) == (False, True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert taken.names == skipped.names
    assert not taken.reads()


def test_any_other_optimizer_has_the_host_read_the_check():
    _, step = stepper(fused=False)
    with Calls() as calls:
        step(torch.randn(8, 2))
    assert "__float__" in calls.reads()


def test_queued_updates_give_the_means_of_those_read_at_once():
    _, step = stepper(fused=True, clip_norm=1.0)
    at_once, queued = (StepMetrics(10, torch.device(name), Group()) for name in ("cpu", "cuda"))
    for number, value in enumerate([1.0, torch.nan, 3.0], 1):
        update = Update(number, "", [[0], [1]], [0.5, 0.5], step(torch.randn(8, 2) * value))
        at_once.add(update)
        queued.add(update)
    assert (at_once.skipped, queued.skipped, len(queued.unread)) == (1, 0, 3)
    means = queued.take_means()
    assert (list(means), means, queued.skipped) == (["loss", "grad_norm"], at_once.take_means(), 1)
