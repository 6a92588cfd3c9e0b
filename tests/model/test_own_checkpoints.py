"""A model that calls torch's reentrant checkpoint itself."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import labrig
from tests.support import same


class Net(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())
        self.recomputes = recomputes

    def forward(self, inputs):
        hidden = self.stem(inputs)
        return self.head(
            checkpoint(self.block, hidden, use_reentrant=True) if self.recomputes else self.block(hidden)
        )


def test_a_checkpointed_block_learns_behind_frozen_layers(project):
    def trained(recomputes):
        torch.manual_seed(0)
        net, data = Net(recomputes), torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 1))
        train = {
            "data_loader": {"dataset": data, "batch_size": 2},
            "steps": 4,
            "scheduler": {"optimizer": "AdamW"},
        }
        train |= {"frozen": ["stem"], "unfreeze": {"stem": 2}}
        builder = {"model": net, "loss": "MSELoss"}
        labrig.load({"name": "run", "structure": {"builder": builder}, "train": train}).train()
        return net.state_dict()

    assert same(trained(True), trained(False))
