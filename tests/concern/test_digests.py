import enum
import random
import threading
from dataclasses import dataclass
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from concern.digests import digest
from tests.forked import SERVER


@dataclass(frozen=True)
class Pair:
    first: object
    second: object


@dataclass(slots=True)
class Slotted:
    number: int


class Colour(enum.Enum):
    RED = 0
    BLUE = 1


def with_cycle_and_lock(number):
    holder = SimpleNamespace(number=number, lock=threading.Lock())
    holder.children = [SimpleNamespace(parent=holder) for _ in range(30)]
    return holder


def samples_of(number):
    return [
        Image.new("L", (2, 2), number),
        SimpleNamespace(number=number),
        Slotted(number),
        Colour(number),
        date(2020, 1, 1 + number),
        bytearray([number]),
        torch.zeros(2).view((2, 1) if number else (1, 2)),
        torch.tensor([1.0 + number]).to_sparse(),
        np.array([SimpleNamespace(number=number)]),
        random.Random(number),
        np.random.default_rng(number),
        torch.Generator().manual_seed(number),
        with_cycle_and_lock(number),
        {word: len(word) + number for word in {"a", "bb", "ccc", "dddd"}},
    ]


def thorough_digests(number):
    return [digest(sample, thorough=True) for sample in samples_of(number)]


@pytest.mark.parametrize(
    ("sample", "stored"),
    [
        ((1, 2.5, "é", b"b", None, True), 3801257441),
        ({"x": torch.arange(6.0).view(2, 3).T, "y": [np.arange(3, dtype=np.int16)]}, 2500418824),
        (Pair({"b", "a"}, np.array(["a", [1]], object)), 298183090),
        ([Image.new("L", (3, 2)), date(2020, 1, 1), torch.eye(2).to_sparse()], 782276185),
    ],
)
def test_a_digest_has_the_value_that_released_checkpoints_hold(sample, stored):
    assert digest(sample) == stored


def test_a_thorough_digest_tells_samples_apart_and_is_the_same_in_another_process():
    assert not set(thorough_digests(0)) & set(thorough_digests(1))
    with SERVER.Pool(1) as pool:
        assert pool.apply(thorough_digests, [1]) == thorough_digests(1)
