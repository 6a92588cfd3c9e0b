"""Workers see what a hook changes in the class variables and module variables that a dataset reads."""

import enum
import importlib
import pickle
import sys
from functools import partial

import numpy as np
import pytest
import torch

from data.loading.changes.snapshot import DatasetSnapshot
from tests.data.test_workers import Numbers, run, warnings


class Add:
    def __init__(self, amount=0):
        self.amount = amount

    def __call__(self, value):
        return value + self.amount


class Config:
    offset = 0


class HeldConfig:
    offset = 0


class Layer(torch.nn.Module):
    def forward(self, value):
        return value + FORWARD_OFFSET


class Helper:
    @staticmethod
    def apply(value):
        return value + HELPER_OFFSET


class MadeForEachSample:
    def __init__(self):
        self.offset = CONSTRUCTOR_OFFSET


def adder(amounts):
    return lambda value: value + amounts[0]


TRANSFORM = Add()
FUNCTION = abs
AMOUNTS = [0]
CLOSURE = adder(AMOUNTS)
NESTED = {"augment": {"offset": 0}}
WEIGHTS = np.zeros(1)
LAYER = Layer()
FORWARD_OFFSET = HELPER_OFFSET = CONSTRUCTOR_OFFSET = 0


class Base(Numbers):
    inherited = 0


class Reader(Base):
    transform = Add()
    offsets = [0]  # noqa: RUF012

    def __init__(self):
        self.config = HeldConfig

    def __getitem__(self, index):
        value = Helper.apply(CLOSURE(FUNCTION(TRANSFORM(self.transform(LAYER(index))))))
        value += self.offsets[0] + self.inherited + self.config.offset + Config.offset
        return value + NESTED["augment"]["offset"] + int(WEIGHTS[0]) + MadeForEachSample().offset


MODULE = sys.modules[__name__]
CHANGES = {
    "new global transform": lambda patch: patch.setattr(MODULE, "TRANSFORM", Add(10)),
    "global transform": lambda patch: patch.setattr(TRANSFORM, "amount", 10),
    "new global function": lambda patch: patch.setattr(MODULE, "FUNCTION", Add(10)),
    "closure": lambda patch: AMOUNTS.__setitem__(0, 10),
    "nested dict": lambda patch: patch.setitem(NESTED["augment"], "offset", 10),
    "global array": lambda patch: WEIGHTS.fill(10),
    "new class transform": lambda patch: patch.setattr(Reader, "transform", Add(10)),
    "class transform": lambda patch: patch.setattr(Reader.transform, "amount", 10),
    "class list": lambda patch: Reader.offsets.__setitem__(0, 10),
    "hidden base variable": lambda patch: patch.setattr(Reader, "inherited", 10),
    "named class": lambda patch: patch.setattr(Config, "offset", 10),
    "held class": lambda patch: patch.setattr(HeldConfig, "offset", 10),
    "read by forward": lambda patch: patch.setattr(MODULE, "FORWARD_OFFSET", 10),
    "read by a helper class": lambda patch: patch.setattr(MODULE, "HELPER_OFFSET", 10),
    "read by a constructor": lambda patch: patch.setattr(MODULE, "CONSTRUCTOR_OFFSET", 10),
}


@pytest.mark.parametrize(
    ("change", "start_method"), [*((change, "fork") for change in CHANGES), ("global transform", "spawn")]
)
def test_the_batch_after_a_change_of_a_variable_has_the_new_value(change, start_method, monkeypatch, caplog):
    AMOUNTS[0] = WEIGHTS[0] = Reader.offsets[0] = 0

    def hook(dataset, step):
        if step == 1:
            CHANGES[change](monkeypatch)

    assert run(Reader(), 1, hook, steps=2, shuffle=False, start_method=start_method) == [[0, 1], [12, 13]]
    assert ["without workers" in text for text in warnings(caplog)] == [True] * (start_method == "spawn")


def by_import(index):
    import settings_of_user

    return index + settings_of_user.OFFSET


def by_import_from(index):
    from settings_of_user import OFFSET

    return index + OFFSET


def by_computed_name(index):
    return index + getattr(importlib.import_module("settings_of_user"), "offset".upper())


def by_new_name(index):
    return index + vars(sys.modules["settings_of_user"]).get("EXTRA", 0)


class Through(Numbers):
    def __init__(self, function):
        self.function = function

    def __getitem__(self, index):
        return self.function(index)


@pytest.mark.parametrize("function", [by_import, by_import_from, by_computed_name, by_new_name])
def test_a_variable_is_followed_through_an_import_and_a_computed_name(function, tmp_path, monkeypatch):
    def hook(dataset, step):
        vars(importlib.import_module("settings_of_user")).update(OFFSET=10, EXTRA=10)

    (tmp_path / "settings_of_user.py").write_text("OFFSET = 0")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("settings_of_user", None)
    if function is not by_import:  # That one is imported first by the worker, and only later by the hook.
        importlib.import_module("settings_of_user")
    assert run(Through(function), 1, hook, steps=2, shuffle=False) == [[0, 1], [12, 13]]


def test_a_variable_that_was_set_before_a_spawned_worker_started_holds(monkeypatch):
    AMOUNTS[0] = WEIGHTS[0] = Reader.offsets[0] = 0
    monkeypatch.setattr(Config, "offset", 10)
    assert run(Reader(), 1, steps=2, shuffle=False, start_method="spawn") == [[10, 11], [12, 13]]


class Side(enum.Flag):
    LEFT = 1
    RIGHT = 2


class Ordinary(Numbers):
    def __init__(self):
        self.layer_class = torch.nn.Linear

    def __getitem__(self, index):
        return partial(torch.tensor, index)(), Side.LEFT | Side.RIGHT


def test_loading_and_pickling_are_no_change_and_a_librarys_classes_are_not_followed():
    dataset = Ordinary()
    snapshot = DatasetSnapshot(dataset)
    pickle.dumps([dataset, dataset[0]])
    assert not snapshot.changes()
    assert {part.path for part, _ in snapshot.small_parts} == {"Ordinary", "Numbers", "Side", __name__}
