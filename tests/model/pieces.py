"""Awkward layers, each from WIDTH features to as many, and a model that chains any of them."""

from collections import OrderedDict, deque

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

WIDTH = 4


def linear():
    return nn.Linear(WIDTH, WIDTH)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def teacher():
    return nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Dropout()).requires_grad_(False).eval()


def from_a_hub():
    return nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)).eval()


def instance_norm():
    norm = nn.InstanceNorm1d(1, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (1, WIDTH)), norm, nn.Flatten())


class Masked(nn.Module):
    """Holds -inf in a buffer and in a trained parameter, and a buffer of booleans."""

    def __init__(self):
        super().__init__()
        mask = nn.Transformer.generate_square_subsequent_mask(WIDTH)
        self.scores = nn.Parameter(mask.clone())
        self.register_buffer("mask", mask)
        self.register_buffer("kept", torch.arange(WIDTH) > 0)

    def forward(self, x):
        return x @ (self.scores + self.mask).softmax(1) * self.kept


class Counting(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("passes", torch.zeros((), dtype=dtype))

    def forward(self, x):
        if self.training:
            self.passes += 1
        return x + 0.01 * self.passes


class Centring(nn.Module):
    """Its buffer is not persistent, and is replaced rather than written to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH), persistent=False)

    def forward(self, x):
        if self.training:
            self.centre = self.centre.lerp(x.detach().mean(0), 0.3)
        return x - self.centre


class Remembering(nn.Module):
    """Its buffer grows with each pass, from no rows or from None."""

    def __init__(self, start, persistent):
        super().__init__()
        self.register_buffer("memory", start, persistent)

    def forward(self, x):
        if self.training:
            row = x.detach()[:1]
            self.memory = row if self.memory is None else torch.cat([self.memory, row])
        return x if self.memory is None else x + 0.1 * self.memory.sum(0)


class Graph(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer(
            "edges", (torch.eye(WIDTH) + torch.eye(WIDTH).roll(1, 0)).to_sparse(), persistent
        )

    def forward(self, x):
        return torch.sparse.mm(self.edges, x.T).T


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, sparse=True)

    def forward(self, x):
        return x + self.table(x.argmax(1))


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=dtype) / 2)

    def forward(self, x):
        return (x.to(self.weight.dtype) @ self.weight).real.float()


class Sometimes(nn.Module):
    """One layer is used by some batches, and the other by none."""

    def __init__(self):
        super().__init__()
        self.seldom, self.never = linear(), linear()

    def forward(self, x):
        return self.seldom(x) if x[0, 0] > 0 else x


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent = deque([0.0], maxlen=2)

    def forward(self, x):
        if self.training:
            self.recent.append(x.detach().mean().item())
        return x - sum(self.recent) / 4

    def get_extra_state(self):
        return self.recent

    def set_extra_state(self, state):
        self.recent = state


PIECES = {
    "linear": linear,
    "tied": tied,
    "teacher": teacher,
    "from_a_hub": from_a_hub,
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "older_spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.3),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "bare_batch_norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None, affine=False),
    "instance_norm": instance_norm,
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "dropout": lambda: nn.Dropout(0.3),
    "masked": Masked,
    "counter": lambda: Counting(torch.int64),
    "float_counter": lambda: Counting(torch.float32),
    "centring": Centring,
    "growing": lambda: Remembering(torch.zeros(0, WIDTH), persistent=True),
    "late": lambda: Remembering(None, persistent=True),
    "cache": lambda: Remembering(None, persistent=False),
    "sparse_buffer": lambda: Graph(persistent=True),
    "sparse_cache": lambda: Graph(persistent=False),
    "sparse_embedding": Lookup,
    "bf16": lambda: Cast(torch.bfloat16),
    "fp16": lambda: Cast(torch.float16),
    "fp64": lambda: Cast(torch.float64),
    "complex": lambda: Cast(torch.complex64),
    "sometimes": Sometimes,
    "extra_state": Windowed,
}


class Chain(nn.Module):
    """Its loss is a mean over the targets that the batch's mask keeps."""

    def __init__(self, names):
        super().__init__()
        # Each piece has a layer in front, so that there is something in it to freeze.
        self.body = nn.Sequential(
            OrderedDict((name, nn.Sequential(linear(), nn.Tanh(), PIECES[name]())) for name in names)
        )
        self.head = linear()

    def forward(self, batch, training=True):
        x, target, mask = batch
        pred = self.head(self.body(x))
        return (((pred - target) ** 2 * mask).sum() / mask.sum(), pred) if training else pred

    def loss_count(self, batch):
        return batch[2].sum()
