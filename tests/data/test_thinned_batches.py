"""Batches from which the collate function drops bad samples count as the samples that are left."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate, get_worker_info

import labrig
from data.loading.thinning import collate_counting
from labrig import cli
from tests.distributed.support import together
from tests.support import add_parts, variant, weights

INPUTS = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS.sum(1, keepdim=True)
# In batches of four, this leaves one sample, four, none and three.
BAD = {0, 1, 3, 8, 9, 10, 11, 14}
SAMPLES = [None if index in BAD else sample for index, sample in enumerate(zip(INPUTS, TARGETS, strict=True))]


class Stream:
    def __iter__(self):
        return iter(SAMPLES)


class Unlabelled:
    def __iter__(self):
        return (sample or (INPUTS[0], None) for sample in SAMPLES[:8] + SAMPLES[12:])


class Split(Unlabelled):
    def __iter__(self):
        get_worker_info()
        return super().__iter__()


def drop_bad(samples):
    return default_collate([sample for sample in samples if sample is not None and sample[1] is not None])


def loss_of(model, indices):
    kept = [index for index in indices if index not in BAD]
    return functional.mse_loss(model(INPUTS[kept]), TARGETS[kept])


@pytest.mark.parametrize(
    ("dataset", "workers", "accumulate"),
    [(SAMPLES, 0, 1), (SAMPLES, 1, 2), (Stream(), 0, 4), (Unlabelled(), 1, 4), (Split(), 1, 4)],
    ids=["alone", "pairs", "stream", "stream in a worker", "split stream"],
)
def test_the_updates_and_the_scores_are_those_of_the_good_samples(project, dataset, workers, accumulate):
    model = nn.Linear(2, 1)
    expected = copy.deepcopy(model)
    loader = {"dataset": dataset, "batch_size": 4, "collect_fn": drop_bad, "shuffle": False}
    loader["num_workers"] = workers
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 0.1, "momentum": 0.9}}
    experiment = {
        "structure": {"builder": {"model": model, "loss": "MSELoss"}},
        "train": {"data_loader": loader, "scheduler": scheduler, "epochs": 1, "accumulate": accumulate},
        "validation": {"data_loaders": {"dev": loader}},
    }
    result = labrig.load(experiment).train()

    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    for indices in torch.arange(16).view(-1, 4 * accumulate).tolist():
        if not BAD.issuperset(indices):
            optimizer.zero_grad()
            loss_of(expected, indices).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert result.scores["dev"]["loss"] == pytest.approx(loss_of(expected, range(16)).item())


def test_unlabelled_samples_that_get_tensors_of_their_own_still_count():
    def apart(samples):
        labelled = [x for x, y in samples if y is not None]
        return torch.tensor(labelled), torch.tensor([x for x, y in samples if y is None])

    for labels in ([0, None, 1, 1], [0, None, None, 1]):
        samples = list(enumerate(labels))
        assert type(collate_counting(apart, samples, list)) is tuple
        assert len(collate_counting(drop_bad, samples, list).dropped) == labels.count(None)


GAPS = """
    class Gaps(Points):
        def __getitem__(self, index):
            return None if index in (0, 1, 2, 3, 5, 9, 10) else super().__getitem__(index)

        def collate(self, samples):
            return torch.utils.data.default_collate([sample for sample in samples if sample is not None])
"""
EXPERIMENT = """
    define: [{name: points, class: Gaps, size: 16}]
    train: {data_loader: {shuffle: false}, epochs: 1}
    validation: {data_loaders: {dev: {dataset: ^points, batch_size: 4}}}
"""


def test_processes_with_unequal_rests_give_the_result_of_one(project):
    add_parts(GAPS)
    alone = labrig.load(variant(EXPERIMENT), {"name": "alone"}).train()
    together(2, {"file": "variant.yaml", "overrides": ["name=two"]})
    torch.testing.assert_close(weights("workspace/two/version_0"), weights(alone.folder))
    assert alone.scores["dev"]["count"] == 9


def test_predictions_keep_the_places_of_dropped_samples(project):
    add_parts(GAPS)
    result = labrig.load(variant(EXPERIMENT)).train()
    assert cli.run(["predict", str(result.folder), "--data", "dev", "-o", "rows.jsonl"], None) == 0
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert len(rows) == 16
    assert [index for index, row in enumerate(rows) if "skipped" in row] == [0, 1, 2, 3, 5, 9, 10]
