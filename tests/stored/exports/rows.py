"""The user's own components of general.yaml."""

import torch
from torch import nn


class Rows:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"x": torch.tensor([index / 6, 1 - index / 4]), "y": index % 2}


class RowModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))

    def forward(self, batch, training=True):
        logits = self.layers(batch["x"])
        return (nn.functional.cross_entropy(logits, batch["y"]), logits) if training else logits
