"""A user's components, written against release 0.1.0. They are frozen: if they fail, labrig has changed."""

import os
import signal

import numpy as np
import torch
from torch import nn

import labrig
from concern.config import Configurable, State


class Points:
    def __init__(self, size: int):
        self.x = torch.randn(size, 2)
        self.y = (self.x.sum(1) > 0).long()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return {"x": self.x[index] + 0.1 * torch.rand(2), "y": self.y[index]}


class Stream(torch.utils.data.IterableDataset):
    """Each pass differs from the last, so that replaying cannot stand in for the state."""

    def __init__(self, size: int):
        self.size, self.at, self.passes = size, 0, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield {"x": torch.randn(2) + self.at % 2 + self.passes, "y": self.at % 2}
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        self.at, self.passes = state["at"], state["passes"]


class Net(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        # A bias before BatchNorm has only rounding for a gradient, which Adam would magnify.
        self.body = nn.Sequential(nn.Linear(2, width, bias=False), nn.BatchNorm1d(width), nn.Tanh())
        self.head = nn.Linear(width, 2)

    def forward(self, batch, training=True):
        features = self.body(batch["x"])
        logits = self.head(features + 0.1 * torch.rand_like(features) if training else features)
        return (nn.functional.cross_entropy(logits, batch["y"]), logits) if training else logits


class Likelihood(Configurable):
    """In DB's style. Unlike an accuracy, its score does not jump with the rounding."""

    scale = State(default=1)

    def __init__(self, **kwargs):
        self.load_all(**kwargs)

    def validate_measure(self, batch, output):
        return output.softmax(1).gather(1, batch["y"][:, None]).flatten().tolist()

    def gather_measure(self, raws, logger):
        meter = labrig.AverageMeter()
        for raw in raws:
            meter.update(self.scale * np.mean(raw), len(raw))
        return {"likelihood": meter}


class Scripted(Likelihood):
    """Also gives these scores in turn, which `best`, the schedule and early stopping follow."""

    scores = State()
    main_metric = "score"
    turn = 0

    def gather_measure(self, raws, logger):
        self.turn += 1
        return super().gather_measure(raws, logger) | {"score": self.scores[self.turn - 1]}

    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


class Totals:
    """Holds a NumPy array, which differs between processes and shows in the rows."""

    def __init__(self):
        self.totals = np.zeros(3)

    def after_step(self, trainer):
        self.totals[trainer.step % 3] += trainer.step * (1 + trainer.process_index)
        trainer.record("totals", self.totals.dot([0.01, 0.02, 0.03]))

    def state_dict(self):
        return {"totals": self.totals}

    def load_state_dict(self, state):
        self.totals = state["totals"]


class Interrupt:
    def after_step(self, trainer):
        if os.environ.get("STOP_AT") == str(trainer.step):
            os.kill(os.getpid(), signal.SIGUSR1)


class Halves(labrig.Trainer):
    """Updates the body at each step, and the head at every `period`-th by its own count."""

    def __init__(self, period: int):
        self.period, self.count = period, 0

    def build_optimizers(self):
        create = self.settings.scheduler.create_optimizer
        return {"body": create(self.model.body), "head": create(self.model.head)}

    def train_step(self, batches):
        self.count += 1
        self.optimize(batches, self.model, "body")
        if self.count % self.period == 0:
            self.optimize(batches, self.model, "head")

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
