"""torchmetrics as the measurer, against the same figures from plain PyTorch."""

import json
from itertools import accumulate

import pytest
import torch
import torchmetrics
from torch import nn

import labrig
from tests.distributed.support import together
from tests.support import (
    AUTO,
    add_parts,
    assert_same_run,
    checkpoint,
    log,
    mistakes,
    only_mistake,
    resumed_at,
    rows,
    train,
    write,
)

pytestmark = pytest.mark.xdist_group("hub")

PARTS = """
    class Thirds:
        def __init__(self, size: int):
            self.x = torch.randn(size, 2, generator=torch.Generator().manual_seed(size))
            self.y = torch.bucketize(self.x.sum(1), torch.tensor([-0.5, 1.0]))

        def __len__(self):
            return len(self.y)

        def __getitem__(self, index):
            return self.x[index], self.y[index]
"""
THIRDS = """
    package: [./parts.py]
    structure:
      builder: {model: {class: torch.nn.Linear, in_features: 2, out_features: 3}, loss: CrossEntropyLoss}
      measurer:
        class: torchmetrics.MetricCollection
        metrics:
          accuracy: {class: torchmetrics.Accuracy, task: multiclass, num_classes: 3}
          recall: {class: torchmetrics.Recall, task: multiclass, num_classes: 3, average: none}
          auroc: {class: torchmetrics.AUROC, task: multiclass, num_classes: 3}
          calibration: {class: torchmetrics.CalibrationError, task: multiclass, num_classes: 3}
          hinge: {class: torchmetrics.HingeLoss, task: multiclass, num_classes: 3}
          confusion: {class: torchmetrics.ConfusionMatrix, task: multiclass, num_classes: 3}
    train:
      data_loader: {dataset: {class: Thirds, size: 80}, batch_size: 8}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 0.1}}
      steps: 30
      model_saver: {monitor: accuracy}
    validation:
      data_loaders:
        dev: {dataset: {class: Thirds, size: 37}, batch_size: 8}
        few: {dataset: {class: Thirds, size: 7}, batch_size: 8}
      interval: 10
"""
THREE = {"task": "multiclass", "num_classes": 3}


@pytest.fixture
def thirds(project):
    add_parts(PARTS)
    return write("thirds.yaml", THIRDS)


def scored(model, samples, measurer, structure=None, monitor=None, **builder):
    """One step at a rate of 0, and then a validation."""
    loader = {"dataset": samples, "batch_size": 4}
    experiment = {
        "structure": {"builder": {"model": model, **builder}, "measurer": measurer, **(structure or {})},
        "train": {
            "data_loader": loader,
            "scheduler": {"optimizer": "SGD", "optimizer_args": {"lr": 0.0}},
            "steps": 1,
            "model_saver": {"monitor": monitor},
        },
        "validation": {"data_loaders": {"dev": loader}},
    }
    return labrig.load(experiment, {"name": "scored"}).train().scores["dev"]


def test_classes_may_be_floats_and_samples_without_a_target_are_left_out(project):
    inputs, model = torch.linspace(-3, 3, 12)[:, None], nn.Linear(1, 1)
    targets = torch.tensor([0, 1, torch.nan, 0, *[torch.nan] * 4, 1, 0, 1, 1])
    metrics = {"ap": torchmetrics.AveragePrecision("binary"), "mse": torchmetrics.MeanSquaredError()}
    scores = scored(
        model,
        list(zip(inputs, targets, strict=True)),
        torchmetrics.MetricCollection(metrics),
        monitor="ap",
        loss=lambda output, _: output.mean(),
    )
    logits, labels = model(inputs).detach()[~targets.isnan(), 0], targets[~targets.isnan()]
    expected = {"ap": metrics["ap"](logits.sigmoid(), labels.long()), "mse": metrics["mse"](logits, labels)}
    assert scores == pytest.approx({name: float(score) for name, score in expected.items()})


def test_a_collection_gives_the_whole_sets_scores_and_one_for_each_class(thirds):
    result = train(file=thirds)
    x = torch.randn(37, 2, generator=torch.Generator().manual_seed(37))
    y, logits = torch.bucketize(x.sum(1), torch.tensor([-0.5, 1.0])), result.module(x).detach()
    hits, scores, chances = (logits.argmax(1) == y).double(), result.scores["dev"], logits.softmax(1)
    recalls = [hits[y == one].mean().item() for one in range(3)]
    areas = [(chances[y == one, one, None] > chances[y != one, one]).double().mean() for one in range(3)]
    expected = {f"recall_{one}": recall for one, recall in enumerate(recalls)} | {
        "recall_mean": sum(recalls) / 3,
        "accuracy": hits.mean().item(),
        "confusion_diagonal": hits.mean().item(),
        "auroc": sum(areas).item() / 3,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert rows(result.folder, "dev")[-1].items() >= scores.items()
    assert "follows the highest dev/accuracy\n" in log(result.folder)
    table = labrig.load(thirds).evaluate().breakdowns["dev"]
    assert table["confusion_1"]["0"] == ((y == 1) & (logits.argmax(1) == 0)).sum()


def test_two_processes_give_the_same_bits_with_unequal_shares_or_none(project, thirds):
    scores = train(file=thirds).scores
    together(2, {"file": str(thirds), "evaluate": {"result_dir": "two"}})
    assert json.loads((project / "two/scores.json").read_text())["scores"] == scores


def test_best_and_plateaus_follow_higher_is_better_and_not_the_name(thirds):
    result = train(
        "structure.measurer.metrics.accuracy={class: torchmetrics.HammingDistance, task: multiclass, "
        "num_classes: 3}",
        "train.early_stopping={monitor: calibration, patience: 9}",
        "structure.measurer.metrics.loss2={class: torchmetrics.Accuracy, task: multiclass, num_classes: 3}",
        "train.scheduler.learning_rate={class: ReduceLROnPlateau, monitor: loss2}",
        file=thirds,
    )
    curve = {row["step"]: row["accuracy"] for row in rows(result.folder, "dev")}
    assert min(curve.values()) < max(curve.values())
    assert checkpoint(result.folder / "model/best")["progress"]["step"] == min(curve, key=curve.get)
    assert "follows the lowest dev/calibration\n" in log(result.folder)
    assert "ReduceLROnPlateau follows the highest dev/loss2\n" in log(result.folder)


def test_a_resume_is_exact(thirds, stopped_at):
    stopped_at(15, file=thirds)
    resumed = train("hooks=[Interrupt]", AUTO, file=thirds).folder
    assert resumed_at(resumed) == [15]
    assert_same_run(resumed, train(file=thirds).folder)


def test_classes_may_have_names_and_their_mean_comes_first(project):
    samples = [(torch.eye(3)[guess], truth) for guess, truth in [(0, 0), (1, 1), (0, 1), (0, 2), (0, 2)]]
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    measurer = {
        "class": "torchmetrics.ClasswiseWrapper",
        "metric": {"class": "torchmetrics.Recall", **THREE, "average": "none"},
        "labels": ["cat", "dog", "eel"],
        "prefix": "recall_",
    }
    scores = scored(model, samples, measurer, loss="CrossEntropyLoss")
    expected = {"recall_mean": 0.5, "recall_cat": 1, "recall_dog": 0.5, "recall_eel": 0}
    assert list(scores.items())[:4] == list(expected.items())


def test_a_ready_made_metric_keeps_its_own_state(project):
    x, y, model = torch.randn(10, 2), torch.randn(10), nn.Linear(2, 1)
    metric = torchmetrics.MeanAbsoluteError()
    metric.update(torch.zeros(1), torch.tensor([50.0]))
    scores = scored(model, list(zip(x, y, strict=True)), metric, loss=lambda pred, _: pred.mean())
    assert scores["mean_absolute_error"] == pytest.approx((model(x)[:, 0] - y).abs().mean().item())
    assert metric.compute() == 50


def test_with_keywords_the_target_is_what_the_model_gets_as_labels(project):
    class Classifier(nn.Linear):
        def forward(self, features, labels):
            logits = super().forward(features)
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    model, x = Classifier(2, 3), torch.randn(10, 2)
    guesses = model(x, torch.zeros(10).long())["logits"].argmax(1)
    samples = [{"x": x[i], "kind": (guesses[i] + (i < 3)) % 3, "label": 0} for i in range(10)]
    builder = {"call": "keywords", "inputs": {"features": "x", "labels": "kind"}}
    scores = scored(model, samples, {"class": "torchmetrics.Accuracy", **THREE}, **builder)
    assert scores["accuracy"] == pytest.approx(0.7)


def test_a_language_model_is_scored_on_the_next_token(project):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    # Once shifted, a sequence is as long as the vocabulary, so the shapes do not tell where the classes are.
    model = GPT2LMHeadModel(GPT2Config(vocab_size=5, n_positions=6, n_embd=8, n_layer=1, n_head=1)).eval()
    ids = torch.randint(5, (10, 6))
    labels = ids.masked_fill(torch.rand(10, 6) < 0.3, -100)
    samples = [{"input_ids": one, "labels": other} for one, other in zip(ids, labels, strict=True)]
    output = model(ids, labels=labels)
    hits = (output.logits[:, :-1].argmax(2) == labels[:, 1:])[labels[:, 1:] != -100]
    perplexity = {"class": "torchmetrics.text.Perplexity"}
    accuracy = {"class": "torchmetrics.Accuracy", "task": "multiclass", "num_classes": 5}
    metrics = [one | {"ignore_index": -100} for one in (perplexity, accuracy)]
    collection = {"class": "torchmetrics.MetricCollection", "metrics": metrics}
    scores = scored(model, samples, collection, monitor="accuracy", call="keywords")
    assert scores["perplexity"] == pytest.approx(output.loss.exp().item(), rel=1e-5)
    assert scores["accuracy"] == pytest.approx(hits.double().mean().item())
    with pytest.raises(labrig.InputError, match="give it `ignore_index: -100`"):
        scored(model, samples, perplexity, call="keywords")


def language_model(kind):
    """Return a tiny model, and the offset from each label to the position whose logits its loss uses."""
    import peft
    import transformers

    torch.manual_seed(0)
    if kind == "unshifted":
        sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
        return transformers.TrOCRForCausalLM(transformers.TrOCRConfig(vocab_size=5, **sizes)), 0
    config = transformers.GPT2Config(vocab_size=5, n_positions=9, n_embd=8, n_layer=1, n_head=1)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), prompt), 2


@pytest.mark.parametrize("kind", ["unshifted", "virtual tokens"])
def test_outputs_meet_the_labels_that_the_models_loss_gives_them(project, kind):
    model, offset = language_model(kind)
    ids, labels = torch.randint(5, (2, 10, 6))
    labels = labels.masked_fill(torch.rand(10, 6) < 0.3, -100)
    output = model.eval()(input_ids=ids, labels=labels)
    hits = (output.logits[:, offset : offset + 6].argmax(2) == labels)[labels != -100]
    samples = [{"input_ids": row, "labels": targets} for row, targets in zip(ids, labels, strict=True)]
    accuracy = {
        "class": "torchmetrics.Accuracy",
        "task": "multiclass",
        "num_classes": 5,
        "ignore_index": -100,
    }
    assert scored(model, samples, accuracy, call="keywords") == {
        "accuracy": pytest.approx(hits.double().mean())
    }
    assert scored(model, samples, None, call="keywords") == {"loss": pytest.approx(output.loss.item())}


def test_a_loss_of_the_builders_that_shifts_is_followed_too(project):
    def next_token(logits, targets):
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())

    model = nn.Embedding.from_pretrained(torch.eye(3).roll(1, 1), freeze=False)
    samples = [(torch.arange(start, start + 4) % 3,) * 2 for start in range(4)]
    assert (
        scored(model, samples, {"class": "torchmetrics.Accuracy", **THREE}, loss=next_token)["accuracy"] == 1
    )


class Echo(nn.Linear):
    """Its prediction is the batch's `x`."""

    def forward(self, batch, training=True):
        return (self.weight.sum(), None) if training else batch["x"]


def test_a_batch_with_several_possible_targets_needs_the_key(project):
    samples = [{"x": torch.eye(3)[index], "labels": 0, "target": index} for index in (0, 1, 2, 2)]
    accuracy = {"class": "torchmetrics.Accuracy", **THREE}
    with pytest.raises(labrig.InputError, match=r"has `labels` and `target`.*`structure\.target`"):
        scored(Echo(1, 1), samples, accuracy)
    assert not list(project.glob("workspace/*/version_*"))
    assert scored(Echo(1, 1), samples, accuracy, {"target": "target"})["accuracy"] == 1


def test_a_class_axis_that_the_shapes_do_not_tell_is_the_losss_or_is_declared(project):
    labels = torch.tensor([1, 2, 0])
    samples = [{"x": torch.eye(3)[labels], "labels": labels}] * 4
    accuracy = {"class": "torchmetrics.Accuracy", **THREE}
    with pytest.raises(labrig.InputError, match=r"`structure\.class_axis`"):
        scored(Echo(1, 1), samples, accuracy)
    assert not list(project.glob("workspace/*/version_*"))
    assert [scored(Echo(1, 1), samples, accuracy, {"class_axis": axis})["accuracy"] for axis in (-1, 1)] == [
        1,
        0,
    ]

    class Transposing(nn.Linear):
        def forward(self, x):
            return x.mT + 0 * self.weight.sum()

    assert (
        scored(Transposing(1, 1), samples, accuracy, call="keywords", loss="CrossEntropyLoss")["accuracy"]
        == 1
    )


def test_a_collection_needs_a_monitor_unless_its_run_has_followed_one(project, thirds, stopped_at):
    with pytest.raises(labrig.InputError, match=r"`train\.model_saver\.monitor`"):
        train("train.model_saver.monitor=null", file=thirds)
    assert not list(project.glob("workspace/*/version_*"))
    stopped_at(15, "train.model_saver.monitor=hinge", file=thirds)
    resumed = train("train.model_saver.monitor=null", AUTO, file=thirds)
    assert json.loads((resumed.folder / "run.json").read_text())["best"]["metric"] == "dev/hinge"


def test_a_metric_that_declares_no_direction_needs_a_mode(project, thirds):
    add_parts("""
        import torchmetrics

        class Agreement(torchmetrics.classification.MulticlassAccuracy):
            higher_is_better = None
    """)
    measurer = "structure.measurer={class: Agreement, num_classes: 3}"
    with pytest.raises(labrig.InputError, match=r"`agreement` is better; set `train\.model_saver\.mode`"):
        train(measurer, "train.model_saver.monitor=null", file=thirds)
    assert not list(project.glob("workspace/*/version_*"))


def test_mistakes_in_metrics_are_reported_together_with_their_lines(thirds):
    assert "did you mean `average`?" in only_mistake(thirds, "structure.measurer.metrics.recall.averag=none")
    text = thirds.read_text().replace(".HingeLoss", ".ROC")
    thirds.write_text(text.replace("AUROC, task: multiclass, num_classes: 3", "AUROC, task: multiclass"))
    auroc, hinge = map(str, mistakes(thirds))
    assert "thirds.yaml:9:" in auroc and "needs `num_classes`" in auroc
    assert "thirds.yaml:11:" in hinge and "a curve" in hinge


def test_what_a_metric_cannot_score_is_told_plainly(thirds):
    assert "not with an output and a target" in only_mistake(
        thirds, "structure.measurer=torchmetrics.MeanMetric"
    )
    with pytest.raises(labrig.InputError, match=r"cannot score the output \(float32 of shape \[8, 3\]\)"):
        train("structure.measurer.metrics.accuracy.num_classes=4", file=thirds)
    with pytest.raises(labrig.InputError, match="has only the keys x, y, index"):
        train("structure.measurer=torchmetrics.MeanSquaredError")


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float16, 500), (torch.bfloat16, 500), (torch.uint8, 60), (torch.int32, 50_000)],
)
def test_a_target_of_a_narrow_type_loses_no_digits_and_does_not_overflow(project, dtype, scale):
    inputs = torch.linspace(1, 3, 8)[:, None]
    targets = (scale * (inputs[:, 0] + torch.tensor([0.3, -0.2] * 4))).to(dtype)
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Flatten(0))
    nn.init.constant_(model[0].weight, scale)
    samples = list(zip(inputs, targets, strict=True))
    scores = scored(model, samples, torchmetrics.R2Score(), loss=nn.L1Loss())
    exact = targets.double()
    unexplained = (scale * inputs[:, 0] - exact).square().sum() / (exact - exact.mean()).square().sum()
    assert list(scores.values()) == pytest.approx([1 - unexplained.item()], abs=1e-5)


def test_the_extremes_of_a_min_max_metric_span_a_loaders_validations_and_a_resume(project, stopped_at):
    add_parts(PARTS)
    file = write(
        "extremes.yaml",
        """
        package: [./parts.py]
        structure:
          builder: {model: {class: torch.nn.Linear, in_features: 2, out_features: 3}, loss: CrossEntropyLoss}
          measurer:
            class: torchmetrics.MinMaxMetric
            base_metric: {class: torchmetrics.HingeLoss, task: multiclass, num_classes: 3}
        train:
          data_loader: {dataset: {class: Thirds, size: 24}, batch_size: 4}
          scheduler: {optimizer: SGD, optimizer_args: {lr: 3}}
          model_saver: {monitor: dev/raw, mode: min}
          steps: 6
        validation:
          interval: 1
          data_loaders:
            dev: {dataset: {class: Thirds, size: 9}, batch_size: 9}
            other: {dataset: {class: Thirds, size: 7}, batch_size: 7}
        hooks: [Interrupt]
        """,
    )
    stopped_at(4, file=file)
    run = train(AUTO, "validation.data_loaders.other.dataset.size=8", file=file).folder
    assert resumed_at(run) == [4]
    for scores in (rows(run, "dev"), rows(run, "other")[3:]):  # Scores of other data are not carried on.
        raw = [row["raw"] for row in scores]
        assert len(set(raw)) > 1
        assert [row["max"] for row in scores] == list(accumulate(raw, max))
        assert [row["min"] for row in scores] == list(accumulate(raw, min))


def test_an_ignored_class_is_in_no_mean_over_classes(project):
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    logits = torch.tensor([[4.0, 0, 0], [4, 0, 0], [0, 4, 0], [4, 3, 0], [0, 0, 4], [0, 0, 4]])
    ignoring = THREE | {"ignore_index": 0}
    metrics = {
        "recall": torchmetrics.Recall(**ignoring, average="macro"),
        "f1": torchmetrics.F1Score(**ignoring, average="macro"),
        "micro": torchmetrics.Accuracy(**ignoring),
        "auroc": torchmetrics.AUROC(**ignoring),
        "ap": torchmetrics.AveragePrecision(**ignoring),
        "iou": torchmetrics.JaccardIndex(**ignoring),
        "ious": torchmetrics.JaccardIndex(**ignoring, average="none"),
        "named": torchmetrics.ClasswiseWrapper(torchmetrics.Precision(**ignoring, average="none")),
        "wrapped": torchmetrics.MinMaxMetric(torchmetrics.Recall(**ignoring, average="macro")),
        "all": torchmetrics.Recall(**THREE, average="macro", ignore_index=-100),
    }
    samples = list(zip(logits, torch.tensor([0, 0, 1, 1, 2, 2]), strict=True))
    collection = torchmetrics.MetricCollection(metrics)
    scores = scored(model, samples, collection, monitor="recall", loss=nn.CrossEntropyLoss())
    expected = dict.fromkeys(["recall", "micro", "iou", "ious_mean", "raw"], 3 / 4)
    expected |= {"f1": 5 / 6, "auroc": 1, "ap": 1, "named_mean": 1, "all": 5 / 6, "ious_0": torch.nan}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, nan_ok=True)
