"""What came of each update: its values for the log, or why it was skipped."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from concern.errors import RunError
from concern.meters import RunningMeans
from experiment.distributed.group import Group

log = logging.getLogger("labrig")

NAMED_SAMPLES = 32
MOST_UNREAD = 1000


class Part(NamedTuple):
    """Of one batch."""

    samples: Sequence[int]
    share: float
    values: dict[str, Any]


@dataclass
class Outcome:
    """Its numbers are tensors until it is read."""

    step: int
    optimizer: str
    parts: list[Part]
    spoilt: Any = False
    norm: Any = None  # of the gradient, if that is clipped
    scale: Any = 1  # of the loss, in fp16


class Outcomes:
    """Reading a number makes the host wait for a GPU, so there they are read together, at a logging step."""

    def __init__(self, limit: int | None, group: Group) -> None:
        self.limit, self.group = limit, group
        self.unread: list[Outcome] = []
        self.tally = RunningMeans()
        self.skipped = 0
        self.streaks: dict[str, int] = {}  # of skipped updates, for each optimizer

    def add(self, outcome: Outcome, at_once: bool) -> None:
        if at_once:
            self.read(outcome)
            return
        for part in outcome.parts:  # the model may write to a tensor that it gave as a metric
            part.values.update(
                {key: one.clone() for key, one in part.values.items() if isinstance(one, Tensor)}
            )
        self.unread.append(outcome)
        if len(self.unread) >= MOST_UNREAD or outcome.spoilt is True:
            self.catch_up()

    def catch_up(self) -> None:
        unread, self.unread = self.unread, []
        fetch_numbers(unread)
        for outcome in unread:
            self.read(outcome)

    def read(self, outcome: Outcome) -> None:
        if outcome.spoilt:
            self.tell_skip(outcome)
            return
        self.streaks[outcome.optimizer] = 0
        prefix = outcome.optimizer and f"{outcome.optimizer}/"
        for _, share, values in outcome.parts:
            for key, value in values.items() if share else ():
                self.tally.add(prefix + key, float(value), share)
        if outcome.norm is not None:
            self.tally.add(f"{prefix}grad_norm", float(outcome.norm))

    def tell_skip(self, outcome: Outcome) -> None:
        own = [
            (part.samples, {key: float(one) for key, one in part.values.items()}) for part in outcome.parts
        ]
        parts = [part for process in self.group.pool(own) for part in process]
        failed = [(samples, values) for samples, values in parts if not math.isfinite(values["loss"])]
        if not failed and outcome.scale > 1:
            return  # the scaler is finding its scale
        culprits = failed or parts
        samples = [sample for part, _ in culprits for sample in part]
        terms = ", ".join(f"{key} {value:.4g}" for key, value in culprits[0][1].items())
        listed = ", ".join(map(str, samples[:NAMED_SAMPLES])) + ", …" * (len(samples) > NAMED_SAMPLES)
        cause = f"the {'loss' if failed else 'gradient'} is not finite ({terms}) on samples {listed}"
        if self.group.is_first:
            log.warning(f"step {outcome.step}: update skipped: {cause}")
        self.skipped += 1
        streak = self.streaks[outcome.optimizer] = self.streaks.get(outcome.optimizer, 0) + 1
        if streak >= (self.limit or math.inf):
            raise RunError(
                f"{streak} updates in a row were not finite, the last at step {outcome.step}: {cause}. "
                "Lower the learning rate, set `train.clip_norm`, or look at those samples."
            )

    def take_means(self) -> dict[str, float]:
        """Over all processes, since the last call. Only the first gets them."""
        for state in self.group.gather(self.state_dict()["tally"])[1:]:
            self.tally.merge(state)
        means = self.tally.take()
        return means if self.group.is_first else {}

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return {"tally": self.tally.state_dict(), "streaks": self.streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tally.load_state_dict(state["tally"])
        self.streaks = state["streaks"]


def fetch_numbers(outcomes: list[Outcome]) -> None:
    """Replace the tensors by numbers, with one copy from the device for each type."""
    places: dict[tuple[Any, ...], list[tuple[dict[str, Any], str]]] = {}
    for outcome in outcomes:
        for holder in (vars(outcome), *(part.values for part in outcome.parts)):
            for key, value in holder.items():
                if isinstance(value, Tensor):
                    places.setdefault((value.dtype, value.device), []).append((holder, key))
    for alike in places.values():
        numbers = torch.stack([holder[key] for holder, key in alike]).tolist()
        for (holder, key), number in zip(alike, numbers, strict=True):
            holder[key] = number
