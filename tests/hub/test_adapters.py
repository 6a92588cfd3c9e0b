"""What peft's methods need from the loop."""

import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labrig
from concern.errors import InputError
from tests.support import same

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("project")]

STEPS = 10
METHODS = {
    "AdaLoraConfig": {"init_r": 4, "target_r": 1, "tinit": 1, "tfinal": 3, "total_step": STEPS, "deltaT": 2},
    "AdamssConfig": {
        **{"r": 8, "num_subspaces": 2, "use_asa": True, "asa_target_subspaces": 3},
        **{"init_warmup": 1, "final_warmup": 6, "mask_interval": 3},
    },
}


def adapted(method, dropout=0.0, **settings):
    import peft

    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Linear(8, 8)).eval()
    return peft.get_peft_model(base, getattr(peft, method)(target_modules=["0", "2"], **settings))


def samples(poisoned=()):
    x, y = torch.randn(2, 4 * STEPS, 8, generator=torch.Generator().manual_seed(0))
    y[list(poisoned)] = torch.nan
    return TensorDataset(x, y)


def train(model, *hooks, poisoned=(), **settings):
    loader = {"dataset": samples(poisoned), "batch_size": 4, "shuffle": False}
    scheduler = {"optimizer": "Adam", "optimizer_args": {"lr": 0.01}}
    experiment = {
        "hooks": list(hooks),
        "structure": {"builder": {"model": model, "loss": "MSELoss"}},
        "train": {"data_loader": loader, "scheduler": scheduler, "steps": STEPS, **settings},
    }
    return labrig.load(experiment).train()


class Stopping:
    def after_step(self, trainer):
        if trainer.step in (5, 8):
            signal.raise_signal(signal.SIGUSR1)


class Allocating:
    def after_step(self, trainer):
        trainer.module.base_model.update_and_allocate(trainer.step - 1)


@pytest.mark.parametrize("method", METHODS)
def test_adapters_are_pruned_as_in_a_plain_loop_with_or_without_a_hook(method):
    if method == "AdamssConfig":
        pytest.importorskip("sklearn")

    def model():
        return adapted(method, **METHODS[method])

    plain = model()
    optimizer = torch.optim.Adam([one for one in plain.parameters() if one.requires_grad], 0.01)
    for step, (x, y) in enumerate(DataLoader(samples(), 4)):
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(x), y).backward()
        optimizer.step()
        plain.base_model.update_and_allocate(step)
    results = [train(model(), Stopping(), checkpoint={"resume": "auto"}) for _ in range(3)]
    assert [result.step for result in results] == [5, 8, STEPS]
    assert same(results[-1].module.state_dict(), plain.state_dict())
    assert same(train(model(), Allocating()).module.state_dict(), plain.state_dict())


def test_a_skipped_update_does_not_keep_adalora_from_its_budget():
    module = train(adapted("AdaLoraConfig", **METHODS["AdaLoraConfig"]), poisoned=[9]).module
    assert sum(one.count_nonzero() for name, one in module.named_parameters() if "lora_E" in name) == 2


class AgainstItsBase(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, x):
        with torch.no_grad(), self.policy.disable_adapter():
            reference = self.policy(x)
        return self.policy(x) - reference


def test_the_base_of_a_model_that_is_compared_with_it_gets_no_dropout_unasked():
    with pytest.raises(InputError, match=r"`train.modes: {policy: eval}`"):
        train(AgainstItsBase(adapted("LoraConfig", dropout=0.5)))
    assert train(AgainstItsBase(adapted("LoraConfig", lora_dropout=0.5))).step == STEPS
