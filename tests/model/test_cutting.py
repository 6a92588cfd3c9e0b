"""A batch that is cut into parts gives the loss and the gradient of the whole batch, or the run stops."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import labrig
from structure.batch_rows import BatchRows
from tests.distributed.support import assert_close_weights, job, needs_sharding, run, together
from tests.support import add_parts, column, log, rows, train

GENERATOR = torch.Generator().manual_seed(0)
INPUTS, TARGETS = torch.randn(7, 6, 3, generator=GENERATOR), torch.randn(7, 6, generator=GENERATOR)
CLASSES = torch.randint(3, (7, 6), generator=GENERATOR)
LENGTHS = torch.tensor([6, 6, 6, 6, 1, 5, 2])  # Nothing is masked in the first batches.
MASK = torch.arange(6) < LENGTHS[:, None]
WEIGHTS = torch.tensor([1.0, 2, 7])


class Model(nn.Module):
    def __init__(self, compute_loss, scale=1.0, middle=None):
        super().__init__()
        self.layer, self.middle, self.compute_loss = nn.Linear(3, 3), middle or nn.Identity(), compute_loss
        self.layer.load_state_dict({"weight": scale * INPUTS[0, :3], "bias": torch.zeros(3)})

    def forward(self, batch, training=True):
        output = self.middle(self.layer(batch["x"]))
        return (self.compute_loss(output, batch["y"], batch["extra"]), output) if training else output


def entropy(output, labels, **options):
    return functional.cross_entropy(output.transpose(1, 2), labels, **options)


def masked_error(output, targets, mask):
    return ((output[..., 0] - targets).square() * mask).sum() / mask.sum()


def masked_bce(output, labels, mask):
    return functional.binary_cross_entropy_with_logits(output[..., 0][mask], labels[mask])


def contrastive(output, *_):
    return functional.cross_entropy(output[:, 0] @ output[:, 1].T, torch.arange(len(output)))


def dice(output, labels, _):
    chances = output[..., 0].sigmoid()
    return 1 - 2 * (chances * (labels == 1)).sum() / (chances.sum() + (labels == 1).sum())


def summed_terms(output, targets, _):
    return {"error": (output[..., 0] - targets).square().sum(), "size": output.abs().sum()}


LOSSES = {
    "ignored": (lambda x, y, _: entropy(x, y), CLASSES.masked_fill(~MASK, -100), MASK),
    "shifted": (lambda x, y, _: entropy(x[:, :-1], y[:, 1:]), CLASSES.masked_fill(~MASK, -100), MASK),
    "class weights": (lambda x, y, _: entropy(x, y, weight=WEIGHTS), CLASSES.masked_fill(~MASK, -100), MASK),
    "filled": (lambda x, y, mask: entropy(x, y.masked_fill(mask == 0, -100)), CLASSES, MASK.long()),
    "by hand": (masked_error, TARGETS, MASK.float()),
    "padding mask": (lambda x, y, padding: masked_error(x, y, ~padding), TARGETS, ~MASK),
    "lengths": (lambda x, y, n: masked_error(x, y, torch.arange(6) < n[:, None]), TARGETS, LENGTHS),
    "missing": (
        lambda x, y, _: masked_error(x, y.nan_to_num(), ~y.isnan()),
        TARGETS.where(MASK, torch.nan),
        MASK,
    ),
    "negative": (lambda x, y, _: masked_error(x, y, y >= 0), TARGETS.abs().where(MASK, -1), MASK),
    "sum": (summed_terms, TARGETS, MASK),
}


def fit(model, targets, extra, batch_size, accumulate=1, builder=None, as_pairs=False):
    samples = [{"x": x, "y": y, "extra": more} for x, y, more in zip(INPUTS, targets, extra, strict=True)]
    dataset = list(zip(INPUTS, targets, strict=True)) if as_pairs else samples
    loader = {"dataset": dataset, "batch_size": batch_size, "shuffle": False, "drop_last": False}
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 0.01}}
    experiment = {
        "structure": {"builder": {"model": model, **(builder or {})}},
        "train": {"data_loader": loader, "scheduler": scheduler, "steps": 2, "accumulate": accumulate},
        "validation": {"data_loaders": {"dev": loader}},
    }
    return labrig.load(experiment).train()


def assert_cutting_changes_nothing(model, targets, extra, batch_size=2, **options):
    whole = fit(copy.deepcopy(model), targets, extra, 7, **options)
    in_parts = fit(model, targets, extra, batch_size, accumulate=7, **options)
    torch.testing.assert_close(in_parts.module.state_dict(), whole.module.state_dict(), rtol=1e-5, atol=1e-6)
    assert in_parts.scores["dev"] == pytest.approx(whole.scores["dev"], rel=1e-5)
    assert column(in_parts, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_parts_give_the_gradient_and_the_losses_of_the_whole_batch(project, name):
    compute_loss, targets, extra = LOSSES[name]
    assert_cutting_changes_nothing(Model(compute_loss), targets, extra)


def guarded_error(output, targets, mask):
    mask = mask * ~targets.isnan()
    return ((output[..., 0] - targets.nan_to_num()).square() * mask).sum() / mask.sum().clamp(min=1)


def selected_error(output, targets, _):
    return functional.mse_loss(output[..., 0][~targets.isnan()], targets[~targets.isnan()])


@pytest.mark.parametrize(
    ("compute_loss", "empty_rows", "has_nan"),
    [
        (guarded_error, [0, 1], True),
        (guarded_error, [2, 3], True),
        (guarded_error, [0, 1], False),
        (selected_error, [0, 1, 2, 3], True),
    ],
)
def test_samples_of_which_nothing_counts_do_not_hide_the_count(project, compute_loss, empty_rows, has_nan):
    mask = MASK.index_fill(0, torch.tensor(empty_rows), False)
    targets, extra = (TARGETS.where(mask, torch.nan), torch.ones(7, 6)) if has_nan else (TARGETS, mask)
    assert_cutting_changes_nothing(Model(compute_loss), targets, extra, batch_size=4)


def test_the_count_shows_in_one_sample_and_a_layer_of_zeros(project):
    assert_cutting_changes_nothing(Model(masked_bce, scale=0), (CLASSES == 1).float(), MASK, batch_size=1)


def test_the_count_shows_in_a_first_batch_whose_positions_all_have_one_loss(project):
    labels = torch.where(LENGTHS == 6, 2, 0)[:, None].expand(7, 6).masked_fill(~MASK, -100)
    model = Model(lambda x, y, _: entropy(0 * x + WEIGHTS, y))
    assert "mean over sum((batch['y'] != -100))" in log(fit(model, labels, MASK, 2, accumulate=2).folder)


@pytest.mark.parametrize("calls", [1, 3])
def test_a_loss_that_changes_after_some_calls_is_counted_as_it_starts(project, calls):
    class WarmingUp(Model):
        passes = 0

        def forward(self, batch, training=True):
            self.passes += 1
            loss, output = super().forward(batch)
            return loss * (1 + (self.passes > calls)), output

    result = fit(WarmingUp(masked_error), TARGETS, MASK.float(), 2, accumulate=2)
    assert "mean over sum(" in log(result.folder)


class KeywordModel(Model):
    def forward(self, x, labels, extra):
        loss, logits = super().forward({"x": x, "y": labels, "extra": extra})
        return {"loss": loss, "logits": logits}


def test_the_builders_ways_of_calling_are_covered(project):
    keywords = {"call": "keywords", "inputs": {"x": "x", "labels": "y", "extra": "extra"}}
    assert_cutting_changes_nothing(KeywordModel(masked_error), TARGETS, MASK, builder=keywords)
    summed = KeywordModel(lambda x, y, _: entropy(x, y, reduction="sum"))
    assert_cutting_changes_nothing(summed, CLASSES, MASK, builder=keywords)
    for loss in (nn.L1Loss(reduction="sum"), lambda x, y: (x - y)[y > 0].abs().mean()):
        assert_cutting_changes_nothing(
            nn.Linear(3, 3), INPUTS.flip(0), MASK, builder={"loss": loss}, as_pairs=True
        )


class Noise(nn.Module):
    def forward(self, values):
        return values + torch.randn_like(values)


def test_noise_and_batch_norms_do_not_hide_the_loss(project):
    middle = nn.Sequential(
        nn.Dropout(), nn.BatchNorm1d(6), nn.BatchNorm1d(6, track_running_stats=False), Noise()
    )
    result = fit(Model(summed_terms, middle=middle), TARGETS, MASK, 3, accumulate=2)
    assert "is a sum" in log(result.folder)
    observed = fit(
        Model(lambda x, y, _: x.square().mean(), middle=copy.deepcopy(middle)), TARGETS, MASK, 3, 2
    )
    declared = fit(
        Model(lambda x, y, _: x.square().mean(), middle=middle), TARGETS, MASK, 3, 2, {"loss_over": "samples"}
    )
    assert "could not verify" not in log(observed.folder)
    assert observed.history == declared.history


MIXINGS = {
    "flipped": lambda x: 0.7 * x + 0.3 * x.flip(0),
    "rolled": lambda x: 0.7 * x + 0.3 * torch.roll(x, 1, dims=0),
    "batch norm": lambda x: functional.batch_norm(x, torch.zeros(6), torch.ones(6), training=True),
    "rare draws": lambda x: (
        x * (torch.empty(len(x), 1, 1).exponential_() + 1).where(torch.arange(len(x)).view(-1, 1, 1) > 1, 1)
    ),
}


@pytest.mark.parametrize("name", MIXINGS)
def test_mixup_and_rare_noise_are_not_taken_for_a_loss_over_the_whole_batch(project, name):
    model = Model(lambda x, y, _: entropy(MIXINGS[name](x), y))
    declared = fit(copy.deepcopy(model), CLASSES, MASK, 3, 2, {"loss_over": "samples"})
    assert column(fit(model, CLASSES, MASK, 3, 2), "loss") == column(declared, "loss")


@pytest.mark.parametrize(("compute_loss", "batch_size"), [(contrastive, 1), (contrastive, 4), (dice, 2)])
def test_a_loss_over_the_whole_batch_must_be_declared_to_be_cut(project, compute_loss, batch_size):
    model = Model(compute_loss)
    with pytest.raises(labrig.InputError, match=r"loss_count\(batch\).*`structure.builder.loss_over: batch`"):
        fit(model, CLASSES, MASK, batch_size, accumulate=2)
    assert torch.equal(model.layer.weight, INPUTS[0, :3])
    assert "depends on their size" in log(fit(model, CLASSES, MASK, batch_size).folder)
    assert "WARNING" not in log(fit(model, CLASSES, MASK, batch_size, 2, {"loss_over": "batch"}).folder)


def test_a_model_that_fits_exactly_is_not_refused_for_its_rounding(project):
    model = Model(lambda x, y, _: functional.mse_loss(x, y), scale=100)
    targets = (INPUTS.double() @ model.layer.weight.double().T).float().detach()
    assert fit(model, targets, MASK, 3, accumulate=2).status == "finished"


def test_an_ignored_label_that_is_the_length_of_a_batch_is_not_taken_for_a_constant(project):
    model = Model(lambda x, y, _: functional.cross_entropy(x[..., 0], y, ignore_index=x.shape[1]))
    assert "is a mean over" not in log(fit(model, CLASSES[:, 0], MASK, 3, accumulate=2).folder)


def test_lists_of_samples_are_told_from_lists_of_fields():
    images, boxes = torch.zeros(2, 3), [{"boxes": torch.zeros(5, 4)}, {"boxes": torch.zeros(1, 4)}]
    batch = BatchRows([images, {"targets": boxes, "steps": torch.zeros(9, 2), "classes": ["a", "b", "c"]}], 2)
    small = batch.small_batch([1])
    assert (small[0].shape, small[1]["steps"].shape, small[1]["classes"]) == ((1, 3), (9, 1), ["a", "b", "c"])
    assert [target["boxes"].shape for target in small[1]["targets"]] == [(1, 4)]
    assert not BatchRows({"images": images, "boxes": torch.zeros(6, 5)}, 2).is_divisible


PARTS = """
    import torch.distributed as dist
    from torch.distributed.nn.functional import all_gather

    class Ignoring(Net):
        def __init__(self, width: int, reduction: str = "mean"):
            super().__init__(width)
            self.reduction = reduction

        def forward(self, batch, training=True):
            logits, labels = super().forward(batch, training=False), batch["y"]
            weight = torch.tensor([1.0, 5.0])
            loss = nn.functional.cross_entropy(logits, labels, weight, reduction=self.reduction)
            return (loss, logits) if training else logits

    class Gathering(Net):
        def __init__(self, width: int, always: bool = False):
            super().__init__(width)
            self.always = always

        def forward(self, batch, training=True):
            keys = queries = super().forward(batch, training=False)
            labels = torch.arange(len(queries))
            if dist.is_initialized() and (self.training or self.always):
                keys, labels = torch.cat(all_gather(queries)), labels + dist.get_rank() * len(labels)
            return (nn.functional.cross_entropy(queries @ keys.T, labels), queries) if training else queries
"""


@needs_sharding
def test_two_processes_equal_one_and_a_collective_in_validation_is_refused(project):
    add_parts(PARTS)
    common = [
        "points.size=17",
        "train.epochs=1",
        "validation.loss=true",
        "validation.data_loaders.dev.dataset.size=19",
    ]
    common.append("train.data_loader.drop_last=false")
    runs = {
        "weighted": ["structure.builder.model={class: Ignoring, width: 8}"],
        "summed": ["structure.builder.model={class: Ignoring, width: 8, reduction: sum}"],
        "gathered": ["structure.builder.model={class: Gathering, width: 8}", "points.size=16"],
    }
    jobs = [job(f"{name}_2", *common, *overrides) for name, overrides in runs.items()]
    jobs.append(job("sharded_2", *common, *runs["weighted"], "train.sharding={modules: [Linear]}"))
    refused = job("refused", *common, *runs["gathered"], "structure.builder.model.always=true")
    assert "calls the collective `all_gather` in validation" in together(2, *jobs, refused, fails=True)
    assert not rows(run("refused"))
    for name, overrides in runs.items():
        train(f"name={name}", *common, *overrides)
        assert_close_weights(name, f"{name}_2")
        for row, other in zip(rows(run(name)), rows(run(f"{name}_2")), strict=True):
            assert other["loss"] == pytest.approx(row["loss"], rel=1e-4)
    sharded_loss, plain_loss = (rows(run(name), "dev")[0]["loss"] for name in ("sharded_2", "weighted"))
    assert sharded_loss == pytest.approx(plain_loss, rel=1e-4)


def test_a_mask_that_leaves_nan_in_the_gradient_is_not_blamed_on_the_rate(project):
    model = Model(lambda x, y, _: (x[..., 0] - y).square().nanmean())
    samples = [{"x": INPUTS[0], "y": TARGETS[0].where(MASK[4], torch.nan), "extra": 0}]
    settings = {"data_loader": {"dataset": samples, "batch_size": 1}, "scheduler": {"optimizer": "SGD"}}
    with pytest.raises(labrig.RunError, match="the learning rate is not the cause"):
        labrig.load({"structure": {"builder": {"model": model}}, "train": settings}).train()
