"""What a model's own loss is a mean over is verified on samples alone and together."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import labrig
from concern.seeding import CPU
from structure.builder import Builder
from structure.label_trace import LabelTrace

CLASSES, LENGTH = 7, 8
WEIGHTS = torch.arange(1.0, CLASSES + 1)
LENGTHS = torch.tensor([2, 8, 5, 3])
IDS, TARGETS = torch.randint(1, CLASSES, (2, 4, LENGTH), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(LENGTH) < LENGTHS[:, None]


class Model(nn.Module):
    def __init__(self, compute_loss, scale=1.0, dropout=0.0):
        super().__init__()
        self.table = nn.Embedding(CLASSES, CLASSES)
        nn.init.normal_(self.table.weight, std=scale, generator=torch.Generator().manual_seed(0))
        self.compute_loss, self.dropout = compute_loss, dropout

    def forward(self, ids, labels, extra):
        logits = functional.dropout(self.table(ids), self.dropout, self.training)
        logits = logits.mean(1) if labels.ndim == 1 else logits
        return {"loss": self.compute_loss(logits, labels, extra), "logits": logits}


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.movedim(-1, 1), labels, **options)


def weighted_mean(logits, labels, weights):
    return (entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()


def mean_of_masked_sequences(logits, labels, mask):
    return ((entropy(logits, labels, reduction="none") * mask).sum(1) / mask.sum(1)).mean()


def up_to_lengths(logits, labels, lengths):
    return weighted_mean(logits, labels, torch.arange(LENGTH) < lengths[:, None])


def with_dice(logits, labels, _):
    probabilities, truth = logits.softmax(2), functional.one_hot(labels, CLASSES)
    overlap = (probabilities * truth).sum((0, 1)) / (probabilities + truth).sum((0, 1))
    return 1 - 2 * overlap.mean()


PADDED = TARGETS.masked_fill(~MASK, -100)
SINGLE = torch.tensor([1, 1, 6, 3])

# The loss, the labels, the batch's other tensor, and the count of all four samples.
LOSSES = {
    "class weights": (
        lambda x, y, _: entropy(x, y, weight=WEIGHTS),
        PADDED,
        MASK,
        WEIGHTS[TARGETS][MASK].sum(),
    ),
    "a classifier's weights": (lambda x, y, _: entropy(x, y, weight=WEIGHTS), SINGLE, MASK, 15),
    "class weights by hand": (lambda x, y, _: weighted_mean(x, y, WEIGHTS[y]), SINGLE, MASK, 15),
    "weights, by samples": (
        lambda x, y, _: entropy(x, y, weight=WEIGHTS, reduction="none").mean(),
        SINGLE,
        MASK,
        4,
    ),
    "sample weights": (weighted_mean, SINGLE, torch.tensor([0.5, 1, 4, 2]), 7.5),
    "filled": (lambda x, y, mask: entropy(x, y.masked_fill(mask == 0, -100)), TARGETS, MASK.long(), 18),
    "indexed": (lambda x, y, mask: entropy(x[mask], y[mask]), TARGETS, MASK, 18),
    "multiplied": (weighted_mean, TARGETS, MASK.float(), 18),
    "padding mask": (lambda x, y, padding: weighted_mean(x, y, ~padding), TARGETS, ~MASK, 18),
    "mask of labels": (lambda x, y, mask: weighted_mean(x[:, :-1], y[:, 1:], mask[:, 1:]), TARGETS, MASK, 14),
    "mask of outputs": (
        lambda x, y, mask: weighted_mean(x[:, :-1], y[:, 1:], mask[:, :-1]),
        TARGETS,
        MASK,
        17,
    ),
    "unused mask": (lambda x, y, _: entropy(x, y) + x.square().mean(0).std(), TARGETS, MASK, 32),
    "all positions": (lambda x, y, _: entropy(x, y, reduction="none").mean(), PADDED, MASK, 32),
    "masked sequences": (mean_of_masked_sequences, TARGETS, MASK, None),
    "a loop over sequences": (lambda x, y, _: sum(map(entropy, x, y)) / len(y), PADDED, MASK, None),
}


def batch_of(labels, extra, rows=slice(None)):
    return {"ids": IDS[rows], "labels": labels[rows], "extra": extra[rows]}


def train(module, labels, extra, batch_size=1, validates=True, builder=None, **settings):
    samples = [batch_of(labels, extra, row) for row in range(4)]
    loader = {"dataset": samples, "batch_size": batch_size, "shuffle": False}
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 1}}
    experiment = {
        "structure": {"builder": {"model": module, "call": "keywords", **(builder or {})}},
        "train": {"data_loader": loader, "scheduler": scheduler, "steps": 2, **settings},
        "validation": {"data_loaders": {"dev": loader}} if validates else None,
    }
    return labrig.load(experiment).train()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("options", [{}, {"scale": 0}, {"dropout": 0.3}], ids=["plain", "zeros", "dropout"])
def test_any_first_batch_shows_the_count(name, options):
    compute_loss, labels, extra, count = LOSSES[name]
    whole, unpadded_sample = batch_of(labels, extra), batch_of(labels, extra, slice(1, 2))
    for first_batch in (whole, unpadded_sample):
        model = Builder(Model(compute_loss, **options), call="keywords", label_shift=int("mask of" in name))
        model = model.build(CPU)
        model.require_count(first_batch)
        assert model.loss_count(whole) == count


@pytest.mark.parametrize(
    "name", ["class weights", "a classifier's weights", "filled", "indexed", "multiplied", "all positions"]
)
def test_accumulation_and_validation_equal_one_large_batch(project, name):
    compute_loss, labels, extra, _ = LOSSES[name]
    whole = train(Model(compute_loss), labels, extra, batch_size=4)
    in_parts = train(Model(compute_loss), labels, extra, accumulate=4)
    torch.testing.assert_close(in_parts.module.state_dict(), whole.module.state_dict())
    true_loss = whole.module(**batch_of(labels, extra))["loss"].item()
    assert in_parts.scores["dev"]["loss"] == pytest.approx(true_loss, rel=1e-5)


@pytest.mark.parametrize("compute_loss", [up_to_lengths, with_dice])
def test_a_count_that_cannot_be_observed_must_be_declared_if_it_matters(project, compute_loss):
    module, builder = Model(compute_loss), {"label_shift": 0}
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(labrig.InputError, match=r"`loss_count\(batch\)`.*`structure\.builder\.loss_over`"):
        train(module, TARGETS, LENGTHS, builder=builder, accumulate=4)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert train(module, TARGETS, LENGTHS, builder=builder, validates=False).status == "finished"
    assert train(module, TARGETS, LENGTHS, builder={"loss_over": "samples"}).status == "finished"


def test_the_method_that_the_error_names_gives_one_large_batch(project):
    class Counting(Model):
        def loss_count(self, batch):
            return batch["extra"].sum()

    whole = train(Model(up_to_lengths), TARGETS, LENGTHS, batch_size=4, validates=False)
    in_parts = train(Counting(up_to_lengths), TARGETS, LENGTHS, accumulate=4)
    torch.testing.assert_close(in_parts.module.state_dict(), whole.module.state_dict())


def test_a_count_that_cannot_be_tested_is_printed_with_its_keys(caplog):
    module = Model(lambda x, y, _: entropy(x, y) * (1 + torch.rand(())))
    with caplog.at_level("INFO", "labrig"):
        assert Builder(module, call="keywords").build(CPU).loss_count(batch_of(PADDED, MASK)) == 18
    assert "could not verify" in caplog.text and "`loss_over`" in caplog.text


def test_the_trace_notices_labels_that_serve_as_indices():
    for compute_loss, may_be_indices in ((LOSSES["filled"][0], False), (with_dice, True)):
        labels = TARGETS.clone()
        with LabelTrace(labels) as trace:
            Model(compute_loss)(IDS, labels, MASK)
        assert trace.may_be_indices == may_be_indices


def two_tasks(logits, labels, _):
    return entropy(logits[:, 0], labels[:, 0]) + entropy(logits[:, 1], labels[:, 1])


def chain_losses(logits, labels):
    """Return each sequence's negative log-likelihood under a CRF whose transitions are all alike."""
    return (logits.logsumexp(2) - logits.gather(2, labels[..., None])[..., 0]).sum(1)


class WithoutLogits(Model):
    def forward(self, ids, labels, extra):
        return {"loss": super().forward(ids, labels, extra)["loss"]}


@pytest.mark.parametrize(
    ("compute_loss", "counts"),
    [
        (two_tasks, None),
        (lambda x, y, _: chain_losses(x, y).mean(), [None, None]),
        (lambda x, y, _: chain_losses(x, y).sum() / y.numel(), [32, 12]),
    ],
    ids=["two tasks", "sums within samples", "mean over positions"],
)
def test_a_count_that_does_not_depend_on_the_pairing_needs_no_key(project, compute_loss, counts):
    labels = TARGETS if counts else TARGETS[:, :2]
    whole = train(WithoutLogits(compute_loss), labels, MASK, batch_size=4, validates=False)
    in_parts = train(WithoutLogits(compute_loss), labels, MASK, accumulate=4)
    torch.testing.assert_close(in_parts.module.state_dict(), whole.module.state_dict())
    batch = batch_of(labels, MASK)
    with pytest.raises(labrig.InputError, match="label_shift"):
        in_parts.model.pairing(batch, has_representer=False)
    if counts:
        shorter_batch = {key: value[:, :3] for key, value in batch.items()}
        assert [in_parts.model.loss_count(batch), in_parts.model.loss_count(shorter_batch)] == counts


@pytest.mark.parametrize(
    ("compute_loss", "labels"),
    [
        (lambda x, y, _: chain_losses(x[:, :-1], y[:, 1:]).mean() / (LENGTH - 1), TARGETS),
        (two_tasks, torch.tensor([[1, 2], [3, -100], [-100, 4], [5, -100]])),
    ],
    ids=["shifted", "two tasks with missing labels"],
)
def test_an_unknown_pairing_stops_the_run_if_no_count_is_certain(compute_loss, labels):
    model = Builder(WithoutLogits(compute_loss), call="keywords").build(CPU)
    with pytest.raises(labrig.InputError, match="label_shift"):
        model.require_count(batch_of(labels, MASK))


def test_half_precision_logits_that_vary_with_the_batch_size_do_not_stop_the_run():
    class Rounding(Model):
        def forward(self, ids, labels, extra):
            logits = (self.table(ids) * (0.88 if len(ids) > 2 else 1)).bfloat16()
            return {"loss": entropy(logits.float(), labels), "logits": logits}

    assert Builder(Rounding(None), call="keywords").build(CPU).loss_count(batch_of(PADDED, MASK)) == 18


def test_a_sum_within_each_sequence_is_a_mean_over_samples():
    module = Model(lambda x, y, _: chain_losses(x, y.clamp(min=0)).mean())
    assert Builder(module, call="keywords").build(CPU).loss_count(batch_of(TARGETS, MASK)) is None
