"""Data that the trained model makes, or orders, is made from the weights after the latest update."""

import copy
import random
from itertools import count, islice

import datasets
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import labrig
from data.loading.loader import DataLoader
from data.loading.model_use import feeding, path_to_model
from data.loading.sampler import Position
from tests.api.test_dicts import StopAt
from tests.data.support import FirstOfTwo, read
from tests.support import assert_same_run, resumed_at

pytestmark = pytest.mark.usefixtures("project")


class Clock(nn.Module):
    """Each update adds 1 to `time`. A sample is the time at which it was made, so its age can be logged."""

    def __init__(self):
        super().__init__()
        # This is too large for the comparison that restarts workers.
        self.time = nn.Parameter(torch.zeros(200_000))

    def now(self):
        return self.time[0].item()

    def forward(self, batch, training=True):
        made = batch["own"] if isinstance(batch, dict) else batch
        return -self.time.sum(), made, {"age": torch.where(made < 0, 0, self.now() - made).abs().max()}


class Stamps(IterableDataset):
    def __init__(self, clock, size=None):
        self.clock, self.size = clock, size

    def __iter__(self):
        return (self.clock.now() for _ in islice(count(), self.size))


class IndexedStamps:
    def __init__(self, clock):
        self.clock = clock

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.clock.now()


class StampSampler(Stamps):
    def __iter__(self):
        return map(int, super().__iter__())


def several(kind, clock, **keys):
    loaders = {"own": {"dataset": Stamps(clock, 3)}, "other": {"dataset": [-1.0] * 4}}
    return {"class": kind, "loaders": loaders, **keys}


def rows_of(clock):
    rows = datasets.Dataset.from_dict({"id": range(6)}).to_iterable_dataset(2)
    return rows.map(lambda row: {"own": clock.now()})


LOADERS = {
    "endless": lambda clock: {"dataset": Stamps(clock), "batch_size": 2},
    "epochs": lambda clock: {"dataset": Stamps(clock, 6), "batch_size": 2},
    "indexed": lambda clock: {"dataset": IndexedStamps(clock), "batch_size": 2},
    "collate": lambda clock: {"dataset": [0] * 6, "collect_fn": lambda samples: torch.tensor([clock.now()])},
    "sampler": lambda clock: {"dataset": [*range(20)], "sampler": StampSampler(clock, 6), "batch_size": 2},
    "mixed": lambda clock: several("MixedLoaders", clock, weights={"own": 1, "other": 1}),
    "zipped": lambda clock: several("ZippedLoaders", clock),
    "hugging face": lambda clock: {"dataset": rows_of(clock), "batch_size": 2},
}


def fit(make_loader, hooks=(), workers=0, name="run", **train):
    clock = Clock()
    train = {"steps": 9, "scheduler": {"optimizer": "SGD", "optimizer_args": {"lr": 1}}} | train
    train["data_loader"] = make_loader(clock) | {"num_workers": workers}
    settings = {"name": name, "structure": {"builder": {"model": clock}}, "train": train, "hooks": [*hooks]}
    return labrig.load(settings | {"logger": {"log_interval": 1, "writers": []}}).train()


@pytest.mark.parametrize("kind", LOADERS)
def test_every_batch_is_made_after_the_update_before_it_also_with_workers_and_resumed(kind, capsys):
    straight = fit(LOADERS[kind], workers=2, name="straight", accumulate=2)
    assert [row["age"] for row in straight.history] == [0] * 9
    assert "is the model that is trained" in capsys.readouterr().err
    fit(LOADERS[kind], [StopAt(3)], accumulate=2)
    resumed = fit(LOADERS[kind], [StopAt(None)], accumulate=2)
    assert_same_run(straight.folder, resumed.folder)
    assert resumed_at(resumed.folder) == [3] and "does not give" not in capsys.readouterr().err


def test_a_stream_sees_what_a_hook_did_after_the_step_and_its_epoch_ends_on_time():
    class Relay:
        """Passes the time on, as a hook passes the weights to a server."""

        time, ends = 0.0, ()

        def now(self):
            return self.time

        def after_step(self, trainer):
            self.time = float(trainer.step)

        def after_epoch(self, trainer):
            self.ends += (trainer.step,)

    relay = Relay()
    result = fit(lambda clock: {"dataset": Stamps(relay, 4)}, [relay])
    assert [row["age"] for row in result.history] == [0] * 9
    assert relay.ends == (4, 8)


def test_a_step_is_saved_if_the_read_after_it_fails():
    def failing(last):
        def now(clock):
            return 1 / 0 if clock.now() == last else clock.now()

        return lambda clock: {"dataset": Stamps(type("Source", (), {"now": lambda _: now(clock)})())}

    with pytest.raises(ZeroDivisionError):
        fit(failing(4))
    result = fit(failing(None), checkpoint={"resume": "workspace/run/version_0"})
    assert resumed_at(result.folder) == [4] and [row["age"] for row in result.history] == [0] * 9


class Breaking(IterableDataset):
    """Gives 4 samples in each epoch, and fails in epoch 1 where it should give the sample `fails_at`."""

    fails_at = None

    def __init__(self, clock=None):
        self.clock = clock

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for number in range(5):
            if (self.epoch, number) == (1, self.fails_at):
                raise ConnectionError
            yield from [random.randrange(50)][: 4 - number]


class Shaking:
    def before_epoch(self, trainer):
        trainer.model.time.data *= 0.9

    def after_epoch(self, trainer):
        trainer.model.time.data += random.random() + np.random.rand() + torch.rand(())


@pytest.mark.parametrize(
    ("kind", "fails_at"), [("stream", 2), ("stream", 4), ("zipped", 4), ("sampler", 2), ("sampler", 4)]
)
def test_a_failed_read_resumes_exactly_even_where_the_stream_would_have_ended(kind, fails_at, monkeypatch):
    def loader(clock):
        if kind == "sampler":
            return {"dataset": [*range(50)], "sampler": Breaking(clock)}
        own = {"dataset": Breaking()}
        zipped = {"class": "ZippedLoaders", "loaders": {"own": own, "other": {"dataset": [0] * 3}}}
        return zipped if kind == "zipped" else own

    def run(name):
        return fit(loader, [Shaking()], name=name, steps=None, epochs=3).folder

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Breaking, "fails_at", fails_at)
        run("run")
    resumed = run("run")
    assert resumed_at(resumed) == [4 + fails_at]
    assert_same_run(run("straight"), resumed)


class Handing:
    def __init__(self, receiver):
        self.receiver = receiver

    def before_train(self, trainer):
        self.receiver.clock = trainer.model


def test_a_model_that_a_hook_hands_over_is_seen_as_held():
    dataset, sampler, stream = IndexedStamps(None), StampSampler(None, 6), Stamps(None)
    for receiver, loader in (
        (dataset, {"dataset": dataset}),
        (sampler, {"dataset": [*range(9)], "sampler": sampler}),
    ):
        result = fit(lambda clock, loader=loader: loader, [Handing(receiver)], 1, type(receiver).__name__)
        assert [row["age"] for row in result.history] == [0] * 9
    with pytest.raises(labrig.InputError, match=r"Stamps\.clock is the model.*`num_workers: 0`"):
        fit(lambda clock: {"dataset": stream}, [Handing(stream)], workers=1)


@pytest.mark.parametrize("kind", ["epochs", "indexed", "collate", "sampler"])
def test_the_generator_of_the_models_device_is_seeded_for_each_batch_only_if_the_data_holds_it(
    kind, monkeypatch
):
    def seeds_of(held):
        seeds = []
        device_module = type("Device", (), {"manual_seed": seeds.append})
        monkeypatch.setattr(torch, "get_device_module", lambda device: device_module)
        read(DataLoader(**LOADERS[kind](held)), 3)
        return seeds

    clock = Clock()
    clock.weight, clock.time = nn.Parameter(torch.zeros(1, device="meta")), None
    clock.now = lambda: 0
    with feeding(clock):
        assert len(set(seeds_of(clock))) >= 3 and seeds_of(clock) == seeds_of(clock)
        assert seeds_of(copy.deepcopy(clock)) == []


def test_a_sampler_that_holds_the_model_gets_the_random_numbers_of_any_other():
    class Drawing(Stamps):
        def __iter__(self):
            return (torch.randint(50, ()) for _ in range(7))

    def batches(held):
        loader = DataLoader(dataset=range(50), sampler=Drawing(held), batch_size=2, collect_fn=list)
        return [(content, step[1]) for content, step in zip(*read(loader, 7), strict=True)]

    clock = Clock()
    with feeding(clock):
        assert batches(clock) == batches(None)


def test_each_of_several_processes_makes_its_samples_itself_unless_they_are_split_by_rank():
    clock, peers = Clock(), FirstOfTwo()
    with feeding(clock):
        with pytest.raises(labrig.InputError, match=r"Stamps\.clock is the model.*`split_stream: false`"):
            DataLoader(dataset=Stamps(clock), split_stream="by_rank").feed(0, True, peers=peers)
        loader = DataLoader(dataset=Stamps(clock), batch_size=2, split_stream="by_worker", collect_fn=list)
        batches = loader.feed(0, True, peers=peers).all_epochs(Position(), peers.share)
    for time in range(3):
        nn.init.constant_(clock.time, time)
        assert next(batches).content == [time]


def test_a_view_of_a_weight_is_the_model_and_a_copy_is_not():
    clock = Clock()
    with feeding(clock):
        assert path_to_model(Stamps(clock.state_dict())) == "Stamps.clock['time']"
        assert path_to_model(Stamps(copy.deepcopy(clock))) is None
