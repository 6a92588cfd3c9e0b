"""torchmetrics' retrieval metrics, which group the samples by their query."""

import pytest
import torch

import labrig
from concern.errors import InputError

SCORES = [0.2, 0.3, 0.5, 0.1, 0.3, 0.5, 0.2, 0.7]
RELEVANT = [0, 0, 1, 0, 1, 0, 1, 0]
QUERIES = [1000] * 3 + [7] * 5


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch, training):
        scores = self.scale * batch["score"]
        return (0 * scores.sum(), scores, {}) if training else scores


def scores_of(samples):
    import torchmetrics

    metrics = {
        "recall": torchmetrics.retrieval.RetrievalRecall(top_k=3),
        "mae": torchmetrics.MeanAbsoluteError(),
    }
    loader = {"dataset": samples, "batch_size": 3}
    experiment = {
        "name": "run",
        "structure": {"builder": {"model": Ranker()}, "measurer": torchmetrics.MetricCollection(metrics)},
        "train": {"data_loader": loader, "steps": 1, "scheduler": {"optimizer": "SGD"}},
        "validation": {"data_loaders": {"dev": loader}},
    }
    return labrig.load(experiment).train().scores["dev"]


def test_queries_that_span_batches_are_scored_whole(project):
    samples = [{"score": score, "target": target} for score, target in zip(SCORES, RELEVANT, strict=True)]
    with pytest.raises(InputError, match="its query's number under `indexes`"):
        scores_of(samples)
    samples = [sample | {"indexes": query} for sample, query in zip(samples, QUERIES, strict=True)]
    assert scores_of(samples) == pytest.approx({"recall": (1 + 1 / 2) / 2, "mae": 3.8 / 8})
