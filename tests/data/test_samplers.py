import itertools
import random
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils import data

import labrig
from concern.config.advice import torch_loader_as_dict
from data.loading.length_batches import LengthBatches
from data.loading.loader import DataLoader
from tests.data.support import assert_resumes, flat, read, warnings
from tests.support import AUTO, add_parts, assert_same_run, only_mistake, resumed_at, train, variant

NUMBERS = list(range(14))


def loader(dataset=NUMBERS, **keys):
    return DataLoader(dataset=dataset, collect_fn=list, **keys)


class CountsEpochs:
    epoch = 0

    def __len__(self):
        return 14

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(14))


class Stateful(CountsEpochs):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.permutation(14))


SAMPLERS = {
    "random": lambda: data.RandomSampler(NUMBERS),
    "generator": lambda: data.RandomSampler(NUMBERS, generator=torch.Generator()),
    "weighted": lambda: data.WeightedRandomSampler(NUMBERS, 13),
    "subset": lambda: data.SubsetRandomSampler(NUMBERS[:12]),
    "set_epoch": lambda: data.DistributedSampler(NUMBERS, 1, 0),
    "counting": CountsEpochs,
    "stateful": Stateful,
    "unseeded": OwnGenerator,
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_has_a_new_order_each_epoch_and_resumes_anywhere(kind, caplog):
    make = SAMPLERS[kind]
    epochs = assert_resumes(lambda: loader(sampler=make(), batch_size=3), 13, caplog)
    assert len(epochs) == 3 and epochs[0] != epochs[1] != epochs[2]
    batched = assert_resumes(lambda: loader(batch_sampler=data.BatchSampler(make(), 3, True)), 13, caplog)
    assert batched[0] != batched[1]


def test_a_batch_sampler_may_be_given_as_the_sampler():
    dataset, sampler = torch.arange(14), data.BatchSampler(NUMBERS[::-1], 4, False)
    theirs = data.DataLoader(dataset, sampler=sampler, batch_size=None)
    advised = torch_loader_as_dict(theirs)
    assert advised == '{"dataset": loader.dataset, "batch_sampler": loader.sampler}'
    with closing(DataLoader(dataset=dataset, sampler=sampler).feed(0, training=False)) as feed:
        assert [batch.content.tolist() for batch in feed.first_epoch()] == [
            batch.tolist() for batch in theirs
        ]


def test_the_batches_are_those_of_torch():
    sampler = data.DistributedSampler(NUMBERS, 1, 0)
    expected = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += data.DataLoader(NUMBERS, 4, sampler=sampler, collate_fn=list)
    assert read(loader(sampler=sampler, batch_size=4, drop_last=False, num_workers=1), 8)[0] == expected


def test_the_seed_decides_a_samplers_order():
    for kind in ("random", "generator"):
        assert (
            read(loader(sampler=SAMPLERS[kind]()), 9)[0]
            != read(loader(sampler=SAMPLERS[kind]()), 9, seed=1)[0]
        )


def test_a_sampler_may_never_end(caplog):
    class Endless:
        def __iter__(self):
            return (random.randrange(14) for _ in itertools.count())

    assert assert_resumes(lambda: loader(sampler=Endless(), batch_size=1500), 5, caplog) == []


def test_a_change_to_a_samplers_state_counts_from_the_next_epoch_also_after_a_resume():
    def run(saved=None):
        sampler = Stateful()
        jump = lambda step: step == 1 and sampler.load_state_dict({"epoch": 50})  # noqa: E731
        return read(loader(sampler=sampler, batch_size=4), 7, saved, after_step=jump)

    straight, checkpoints = run()
    assert straight[3] == np.random.default_rng(51).permutation(14)[:4].tolist()
    assert run(checkpoints[1])[0] == straight[2:]


def test_an_order_that_cannot_be_repeated_is_told(caplog):
    saved = read(loader(sampler=NUMBERS), 2)[1][-1]
    read(loader(sampler=NUMBERS[::-1]), 3, saved)
    assert "differs from a straight one" in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sampler": [[0, 1]]}, "name it as the `batch_sampler`"),
        ({"batch_sampler": NUMBERS}, "name it as the `sampler`"),
        ({"sampler": [0], "batch_size": 2}, "gave no batch in epoch 0"),
        ({"sampler": data.DistributedSampler(NUMBERS, 2, 0)}, "gives one of 2 parts"),
        ({"dataset": iter(NUMBERS), "sampler": NUMBERS}, "needs a dataset with indices"),
        ({"dataset": data.DataLoader(NUMBERS), "collect_fn": None}, "would be batched again"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(labrig.InputError, match=message):
        read(DataLoader(**{"dataset": NUMBERS, "collect_fn": list} | keys), 1)


TEXTS = [{"input_ids": [index] * (1 + index * 7 % 20)} for index in range(60)]


@pytest.mark.parametrize("size", [{"max_tokens": 40}, {"batch_size": 4}])
def test_length_batches_hold_each_sample_once_with_little_padding(size, caplog):
    count = len(LengthBatches(TEXTS, **size))
    make = lambda: loader(TEXTS, batch_sampler=LengthBatches(TEXTS, **size))  # noqa: E731
    first, second = assert_resumes(make, 2 * count, caplog, at=[2, count])
    assert len(first) == count and first != second
    assert sorted(row["input_ids"][0] for row in flat(first)) == list(range(60))
    padded = [len(batch) * max(len(row["input_ids"]) for row in batch) for batch in first]
    assert max(padded) <= size.get("max_tokens", 80)
    assert sum(padded) < 1.1 * sum(len(row["input_ids"]) for row in TEXTS)


def test_length_batches_refuse_a_sample_over_the_budget_and_a_wrong_key():
    with pytest.raises(labrig.InputError, match="sample 17 has 20 tokens"):
        LengthBatches(TEXTS, max_tokens=19)
    with pytest.raises(labrig.InputError, match="did you mean `input_ids`"):
        LengthBatches(TEXTS, 4, key="input_id")


def test_getitems_is_called_unless_a_subclass_has_its_own_getitem():
    class Many(list):
        def __getitems__(self, indices):
            return [-index for index in indices]

    class One(Many):
        def __getitem__(self, index):
            return 10 * index

    for dataset, expected in [
        (Many(NUMBERS), -1),
        (data.Subset(Many(NUMBERS), [0, 5]), -5),
        (One(NUMBERS), 10),
    ]:
        assert read(loader(dataset, batch_size=2, shuffle=False), 1)[0] == [[0, expected]]


@pytest.mark.parametrize(
    "keys",
    [
        "sampler: {class: torch.utils.data.RandomSampler, num_samples: 40}",
        "sampler: {class: RandomSampler, data_source: ^points, num_samples: 40}",
        "sampler: DistributedSampler, batch_size: 32",
        "batch_sampler: {class: LengthBatches, key: index, max_tokens: 4000}",
        "batch_sampler: Ragged",
    ],
)
def test_a_run_with_a_sampler_resumes_exactly(stopped_at, keys):
    add_parts("""
        class Ragged:
            def __len__(self): return 5
            def set_epoch(self, epoch): self.count = 3 + 2 * epoch
            def __iter__(self): return (torch.randperm(99)[: random.randint(2, 9)] for _ in range(self.count))
    """)
    words = [f"train.data_loader={{{keys}}}", "train.scheduler.learning_rate=CosineLearningRate"]
    words += ["validation.data_loaders.dev.batch_sampler={class: LengthBatches, key: index, batch_size: 30}"]
    straight = train(*words, "tag=straight")
    stopped_at(7, *words)
    folder = train(*words, AUTO).folder
    assert_same_run(straight.folder, folder)
    assert (resumed_at(folder), straight.scores["dev"]["count"]) == ([7], 101)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("sampler: RandomSampler, shuffle: true", "`shuffle` has no effect beside `sampler`"),
        ("sampler: {class: RandomSampler, num_sample: 3}", "did you mean `num_samples`"),
        ("batch_sampler: LengthBatches", "add `batch_size` or `max_tokens`"),
        ("batch_size: 2, batch_sampler: {class: LengthBatches, max_tokens: 9}", "keep one of them"),
        ("class: torch.utils.data.DataLoader, dataset: ^points", "remove `class` and keep the other keys"),
        ("pin_memory: true", "labrig sees to pin_memory"),
        ("collate_fn: list", "did you mean `collect_fn`"),
    ],
)
def test_mistakes_in_a_loader_are_told(project, keys, message):
    assert message in only_mistake(variant(f"train: {{data_loader: {{{keys}}}}}"))


def test_the_advice_for_a_ready_torch_loader_can_be_pasted(project):
    points = [{"x": torch.ones(2), "y": 1}] * 10
    ready = data.DataLoader(points, 4, shuffle=True, collate_fn=lambda many: data.default_collate(many))
    with pytest.raises(labrig.InputError) as caught:
        labrig.load("points.yaml", {"train.data_loader": ready})
    advice = str(caught.value).partition("give a dict of its arguments: ")[2].splitlines()[0]
    keys = eval(advice, {"loader": ready})
    assert keys["collect_fn"] is ready.collate_fn
    assert labrig.load("points.yaml", {"train.data_loader": keys}).train().step == 3 * len(ready)


def test_a_function_that_returns_a_torch_loader_is_told(project):
    add_parts("def batches(): return torch.utils.data.DataLoader(Points(8))")
    with pytest.raises(labrig.InputError, match="have the function return the dataset"):
        train("train.data_loader=batches")
