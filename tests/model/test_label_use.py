"""How a model's own loss uses its labels is observed, and then weights batches and pairs metrics' inputs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import labrig
from concern.seeding import CPU
from structure.builder import Builder
from structure.label_trace import LabelTrace
from tests.distributed.support import assert_close_weights, job, needs_sharding, run, together
from tests.support import add_parts, only_mistake, rows, variant

CLASSES, LENGTH, PREFIX = 7, 9, 3


def next_token(logits, labels, **options):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def same_token(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def by_hand(logits, labels, ignored=-100):
    """Return each label's loss and whether it counts, without torch's cross-entropy."""
    counts = labels != ignored
    return -logits.log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[..., 0] * counts, counts


def smoothed_by_hand(logits, labels):
    losses, counts = by_hand(logits[:, :-1], labels[:, 1:])
    return 0.8 * losses.sum() / counts.sum() - 0.2 * logits.log_softmax(2).mean() + 3


def focal_without_zeros(logits, labels):
    losses, counts = by_hand(logits, labels, ignored=0)
    return ((1 - (-losses).exp()) * losses).sum() / counts.sum()


def mean_of_each_sequence(logits, labels):
    losses = next_token(logits, labels, reduction="none").view(len(labels), -1)
    return (losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()


def after_prefix_by_hand(logits, labels):
    losses, counts = by_hand(logits[:, PREFIX - 1 : -1], labels)
    return losses.sum() / counts.sum()


def ctc(logits, labels):
    lengths, frames = (labels > 0).sum(1), torch.full((len(labels),), logits.shape[1])
    return functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), labels[labels > 0], frames, lengths)


def reversed_by_hand(logits, labels):
    return by_hand(logits.flip(1), labels)[0].mean()


class TaggerWithCTCInItsName(nn.Module):
    """Its logits are nearly all alike, as an untrained model's are."""

    def __init__(self, compute_loss, extra_positions=0, scale=0.01):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.table = nn.Parameter(scale * torch.randn(CLASSES, CLASSES, generator=generator))
        self.places = nn.Parameter(
            scale * torch.randn(LENGTH + extra_positions, CLASSES, generator=generator)
        )
        self.compute_loss = compute_loss

    def forward(self, input_ids, labels=None):
        logits = self.places + functional.pad(self.table[input_ids], (0, 0, len(self.places) - LENGTH, 0))
        return {"loss": None if labels is None else self.compute_loss(logits, labels), "logits": logits}


Tagger = TaggerWithCTCInItsName


def tokens(count=4):
    return torch.randint(1, CLASSES, (count, LENGTH), generator=torch.Generator().manual_seed(count))


def padded(labels, value=-100):
    """Return four rows of labels, of which 2, 9, 5 and 3 are left."""
    return labels.masked_fill(torch.arange(LENGTH) >= torch.tensor([[2], [9], [5], [3]]), value)


def build(module, **keys):
    return Builder(module, call="keywords", **keys).build(CPU)


# The loss, the model's other arguments, the ignored value, the offset of label 1's position, and the count.
LOSSES = {
    "shifted": (next_token, (), -100, -1, 15),
    "unshifted": (same_token, (), -100, 0, 19),
    "zero logits": (next_token, (0, 0), -100, -1, 15),
    "smoothed, with another term": (lambda x, y: next_token(x, y, label_smoothing=0.3) + 2, (), -100, -1, 15),
    "with a temperature": (lambda x, y: next_token(x / 2, y), (), -100, -1, 15),
    "ignores zeros": (lambda x, y: same_token(x, y, ignore_index=0), (), 0, 0, 19),
    "masks its padding": (lambda x, y: next_token(x, y.masked_fill(y == 0, -100)), (), 0, -1, 15),
    "virtual tokens": (lambda x, y: same_token(x[:, PREFIX - 1 : -1], y), (PREFIX,), -100, PREFIX - 1, 19),
    "image prefix": (lambda x, y: next_token(x[:, PREFIX:], y), (PREFIX,), -100, PREFIX - 1, 15),
    "suffix": (lambda x, y: same_token(x[:, :LENGTH], y), (PREFIX,), -100, 0, 19),
    "smoothed by hand": (smoothed_by_hand, (), -100, -1, 15),
    "focal": (focal_without_zeros, (), 0, 0, 19),
    "prefix by hand": (after_prefix_by_hand, (PREFIX,), -100, PREFIX - 1, 19),
    "mean over sequences": (mean_of_each_sequence, (), -100, -1, None),
    "sum over each sequence": (lambda x, y: next_token(x, y, reduction="sum") / len(y), (), -100, -1, None),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_first_batch_shows_the_pairing_and_the_count(name):
    compute_loss, arguments, ignored, offset, count = LOSSES[name]
    batch = {"input_ids": tokens(), "labels": padded(tokens(), ignored)}
    unpadded_row = {"input_ids": tokens(1), "labels": tokens(1)}
    without_targets = batch | {"labels": torch.full_like(tokens(), ignored)}
    for first_batch in (batch, unpadded_row, without_targets):
        model = build(Tagger(compute_loss, *arguments))
        pairing = model.pairing(first_batch, has_representer=False)
        assert pairing.offset(len(model.module.places), LENGTH) == offset
        assert model.loss_count(batch) == count


def test_a_ctc_loss_is_a_mean_over_samples_whatever_its_class_is_called():
    class Reader(Tagger):
        pass

    batch = {"input_ids": tokens(), "labels": padded(tokens())}
    model = build(Reader(ctc, 2 * LENGTH))
    assert (model.loss_count(batch), model.pairing(batch, has_representer=False)) == (None, None)


def test_the_ignored_value_of_single_labels_is_observed():
    module = Tagger(lambda x, y: functional.cross_entropy(x[:, 0], y, ignore_index=-1))
    assert build(module).loss_count({"input_ids": tokens(), "labels": torch.tensor([1, -1, 0, -1])}) == 2


def train(module, batch_size=1, builder=None, validation=None, **settings):
    samples = [
        {"input_ids": ids, "labels": labels} for ids, labels in zip(tokens(), padded(tokens()), strict=True)
    ]
    loader = {"dataset": samples, "batch_size": batch_size, "shuffle": False}
    scheduler = {"optimizer": "SGD", "optimizer_args": {"lr": 1}}
    experiment = {
        "structure": {"builder": {"model": module, "call": "keywords", **(builder or {})}},
        "train": {"data_loader": loader, "scheduler": scheduler, "steps": 2, **settings},
        "validation": {"data_loaders": {"dev": loader}} if validation else None,
    }
    return labrig.load(experiment).train()


@pytest.mark.parametrize("compute_loss", [next_token, mean_of_each_sequence])
def test_accumulation_and_validation_equal_one_large_batch(project, compute_loss):
    whole = train(Tagger(compute_loss, scale=1), batch_size=4, validation=True)
    in_parts = train(Tagger(compute_loss, scale=1), accumulate=4, validation=True)
    torch.testing.assert_close(in_parts.module.state_dict(), whole.module.state_dict())
    assert in_parts.scores["dev"] == pytest.approx(whole.scores["dev"])


@needs_sharding
def test_several_processes_observe_alike_with_or_without_sharding(project):
    add_parts("""
        class Sequences:
            def __len__(self):
                return 5

            def __getitem__(self, index):
                ids = (torch.arange(6) * (index + 1)) % 7
                return {"ids": ids, "labels": ids.masked_fill(torch.arange(6) > index + 1, -100)}

        class Shifting(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(7, 4)
                self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 7)])

            def forward(self, ids, labels):
                logits = self.blocks[1](self.blocks[0](self.table(ids)))
                return nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), logits

        class Spread:
            def validate_measure(self, batch, output):
                return output.std().item()

            def gather_measure(self, raws, logger):
                return {"error": np.mean(raws)}
    """)
    variant("""
        structure: {builder: {model: {class: Shifting}, call: keywords}, measurer: Spread}
        train: {data_loader: {dataset: {class: Sequences}, batch_size: 4}, steps: 3}
        validation: {loss: true, data_loaders: {dev: {dataset: {class: Sequences}, batch_size: 2}}}
    """)
    sharded = job("sharded", "train.sharding=full", file="variant.yaml")
    together(2, job("replicas", file="variant.yaml"), sharded)
    scores = labrig.load("variant.yaml", ["name=alone"]).train().scores["dev"]
    assert_close_weights("replicas", "alone")
    for name in ("replicas", "sharded"):
        (row,) = rows(run(name), "dev")
        assert {"error": row["error"], "loss": row["loss"]} == pytest.approx(scores, rel=1e-5)


def test_a_pairing_that_cannot_be_observed_must_be_declared_if_it_matters(project):
    module = Tagger(lambda logits, labels: reversed_by_hand(logits[:, :-1], labels[:, 1:]))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(labrig.InputError, match=r"`structure\.builder\.label_shift`"):
        train(module, validation=True)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert train(module).status == "finished"
    batch = {"input_ids": tokens(), "labels": padded(tokens(), 0)}
    assert build(module, label_shift=1, ignore_index=0).loss_count(batch) == 15
    assert build(module, loss_over="samples").loss_count(batch) is None


def test_observing_changes_no_bit_and_is_done_once(project):
    passes = []

    class Restless(Tagger):
        def __init__(self):
            super().__init__(next_token)
            self.norm, self.rng, self.calls = nn.BatchNorm1d(LENGTH), torch.Generator().manual_seed(0), []
            self.register_buffer("total", torch.zeros(()))

        def forward(self, input_ids, labels):
            passes.append(torch.is_grad_enabled())
            self.calls.append(1)
            self.total += torch.rand((), generator=self.rng) + torch.rand(())
            logits = self.norm(self.table[input_ids]) / (self.total + len(self.calls))
            labels[:, 1] = labels[:, 1].remainder(CLASSES - 1) + 1  # It changes its batch, too.
            return next_token(logits, labels), logits

    declared = train(Restless(), accumulate=2, builder={"label_shift": 1, "loss_over": "labels"})
    assert passes == [True] * 4
    observed = train(Restless(), accumulate=2)
    assert passes[-4:] == [True] * 4 and not any(passes[4:-4]) and len(passes) > 8
    torch.testing.assert_close(observed.module.state_dict(), declared.module.state_dict(), rtol=0, atol=0)


def test_the_loss_in_a_tuple_is_its_single_number():
    class LogitsFirst(Tagger):
        def forward(self, input_ids, labels=None):
            output = super().forward(input_ids, labels)
            return output["logits"], output["loss"]

    module, batch = LogitsFirst(next_token), {"input_ids": tokens(), "labels": tokens()}
    logits, loss = module(**batch)
    torch.testing.assert_close(build(module)(batch), (loss, logits))
    torch.testing.assert_close(build(module)(batch, training=False), logits)
    with pytest.raises(labrig.InputError, match="gave no loss"):
        build(LogitsFirst(lambda logits, labels: logits.sum(2)))(batch)


def test_passing_label_as_labels_is_printed_once(caplog):
    model = build(Tagger(next_token))
    with caplog.at_level("INFO", "labrig"):
        for _ in range(2):
            model({"input_ids": tokens(), "label": tokens()})
    assert caplog.text.count("`label` is passed as `labels`; `inputs` can name another key") == 1


def test_a_method_named_like_pefts_does_not_decide_which_keys_are_passed():
    class Wrapper(Tagger):
        def get_base_model(self):
            return nn.Identity()

    assert build(Wrapper(next_token))({"input_ids": tokens(), "labels": tokens()})[0] > 0


@pytest.mark.parametrize(
    "key", ["builder.label_shift=1", "builder.loss_over=labels", "target=y", "class_axis=1"]
)
def test_a_declaration_that_nothing_would_read_is_refused(project, key):
    assert "remove it" in only_mistake("points.yaml", f"structure.{key}")


def test_a_label_that_is_no_class_is_refused_before_torch_sees_it():
    labels = torch.tensor([0, CLASSES])
    with pytest.raises(IndexError, match=f"the label {CLASSES} is not one of"), LabelTrace(labels):
        functional.cross_entropy(torch.zeros(2, CLASSES), labels)
