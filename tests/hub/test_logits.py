"""A torchmetrics score is that of the whole loader, whether the model gives logits or probabilities."""

import copy
import inspect
import logging

import pytest
import torch
from torch import nn
from torchmetrics import classification, regression, wrappers

import labrig
from concern.seeding import CPU
from experiment.evaluation.metric_inputs import MetricInputs, OutputAndTarget
from experiment.evaluation.metric_pass import MetricPass
from structure.structure import Structure
from tests.hub.test_torchmetrics import scored

pytestmark = pytest.mark.xdist_group("hub")

ARGUMENTS = {"num_classes": 3, "num_labels": 3}
ARGUMENTS |= {f"min_{name}": 0.5 for name in ("precision", "recall", "sensitivity", "specificity")}


def samples_for(task):
    """Logits of which the first and the last could be probabilities, and their targets."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.rand((10,) if task == "Binary" else (10, 3), generator=generator)
    logits[3:6] = 6 * logits[3:6] - 4
    if task == "Multiclass":
        return logits, torch.arange(10) % 3
    return logits, (torch.arange(logits.numel()) % 2).view(logits.shape)


def in_batches(metric, output, target, size, ranks=1):
    """Each batch's result is copied, as it is between processes."""
    inputs = MetricInputs(Structure(builder=None, measurer=metric))
    passes = [MetricPass(metric, inputs, CPU, is_main=rank == 0) for rank in range(ranks)]
    for index, batch in enumerate(zip(output.split(size), target.split(size), strict=True)):
        passes[0].receive(copy.deepcopy(passes[index % ranks].measure(OutputAndTarget(*batch, None))))
    return passes[0].gather_measure([], logging.getLogger("labrig"))


def metrics_for(task):
    for name in dir(classification):
        if name.startswith(task) and not name.endswith(("Curve", "Fairness", "Rates", task + "ROC")):
            cls = getattr(classification, name)
            parameters = inspect.signature(cls).parameters
            arguments = {key: value for key, value in ARGUMENTS.items() if key in parameters}
            yield cls(**arguments, **({"beta": 2.0} if "beta" in parameters else {}))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", ["Binary", "Multilabel", "Multiclass"])
def test_no_metric_depends_on_the_batch_size_or_on_the_processes(task):
    logits, target = samples_for(task)
    probabilities = logits.softmax(1) if task == "Multiclass" else logits.sigmoid()
    metrics = list(metrics_for(task))
    assert len(metrics) > 12
    for metric in metrics:
        expected = without_thresholds(in_batches(metric, probabilities, target, 10))
        for output, size, ranks in [(logits, 1, 1), (logits, 1, 3), (logits, 3, 2), (probabilities, 3, 2)]:
            scores = in_batches(metric, output, target, size, ranks)
            assert without_thresholds(scores) == pytest.approx(expected, abs=1e-5), metric


def without_thresholds(scores):
    return {name: value for name, value in scores.items() if "threshold" not in name}


@pytest.mark.parametrize("scale", [0.3, 60.0])  # These are similarities, and logits that saturate a sigmoid.
@pytest.mark.parametrize(("size", "ranks"), [(6, 1), (1, 2)])
def test_a_threshold_is_a_value_of_the_output_and_is_in_no_mean(scale, size, ranks):
    output, target = scale * torch.tensor([0.1, 0.9, -0.7, 0.5, 0.6, -0.2]), torch.tensor([0, 1, 0, 1, 0, 0])
    metric = classification.BinarySpecificityAtSensitivity(min_sensitivity=1.0)
    scores = in_batches(metric, output, target, size, ranks)
    name = "specificity_at_sensitivity"
    assert list(scores.items()) == [(name, 0.75), (f"{name}_threshold", output[3].item())]


def test_thresholds_of_probabilities_of_a_grid_and_of_classes():
    output, target = torch.tensor([-2.0, 2.0, 1.0, -1.0]), torch.tensor([0, 1, 1, 0])
    name = "recall_at_fixed_precision"
    metric = classification.BinaryRecallAtFixedPrecision(1.0)
    assert in_batches(metric, output.sigmoid(), target, 2)[f"{name}_threshold"] == output.sigmoid()[2]
    grid = classification.BinaryRecallAtFixedPrecision(1.0, thresholds=[0.1, 0.5, 0.9])
    assert in_batches(grid, output, target, 1, 2) == {name: 1.0, f"{name}_threshold": 0.0}
    logits = torch.stack([torch.zeros(4), output], 1)
    scores = in_batches(classification.MulticlassRecallAtFixedPrecision(2, 1.0), logits, target, 2)
    assert scores[f"{name}_mean"] == 1.0
    assert scores[f"{name}_softmax_threshold_1"] == pytest.approx(output.sigmoid()[2].item())


def test_a_p_value_is_in_no_mean():
    metric = regression.KendallRankCorrCoef(t_test=True)
    output, target = torch.arange(5.0), torch.tensor([0.0, 2, 1, 3, 4])
    tau, p_value = metric(output, target)
    name = "kendall_rank_corr_coef"
    assert list(in_batches(metric, output, target, 2).items()) == [(name, tau), (f"{name}_p_value", p_value)]


def test_wrappers_and_ignored_positions():
    logits, target = samples_for("Multilabel")
    accuracy = classification.MultilabelAccuracy(3, average=None)
    each_column = wrappers.MultioutputWrapper(classification.BinaryAccuracy(), 3)
    for metric in (wrappers.ClasswiseWrapper(accuracy), each_column, 1 - accuracy):
        assert in_batches(metric, logits, target, 1) == in_batches(metric, logits.sigmoid(), target, 10)
    padded = torch.tensor([[0.2, -9.0], [0.7, 0.1]]), torch.tensor([[0, -100], [1, 0]])
    assert in_batches(classification.BinaryAccuracy(ignore_index=-100), *padded, 1) == {"accuracy": 1}


class Scaled(nn.Module):
    def __init__(self, eval_sigmoid=False):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.eval_sigmoid = eval_sigmoid

    def forward(self, x):
        return (x * self.scale).sigmoid() if self.eval_sigmoid and not self.training else x * self.scale


def test_the_loss_or_the_key_settles_outputs_that_all_lie_between_0_and_1(project):
    def accuracy(model, values, loss, **structure):
        samples = [(torch.tensor(value), torch.tensor(float(value > 0))) for value in values]
        return scored(model, samples, classification.BinaryAccuracy(), structure, loss=loss)["accuracy"]

    small = [0.1, 0.2, 0.3, 0.9]
    assert accuracy(Scaled(), small, "BCEWithLogitsLoss") == 1
    assert accuracy(Scaled(), small, "BCELoss") == 0.25
    assert accuracy(Scaled(), small, "MSELoss", logits=True) == 1
    assert accuracy(Scaled(eval_sigmoid=True), [-2.0, -0.1, 0.1, 3.0], "BCEWithLogitsLoss") == 1
    with pytest.raises(labrig.InputError, match=r"`structure\.logits` is false"):
        accuracy(Scaled(), [-2.0, 0.1, 0.2, 0.3], "MSELoss", logits=False)


@pytest.mark.parametrize("score", ["AUROC", "AveragePrecision"])
def test_logits_that_saturate_keep_their_order(score):
    logits = torch.tensor([0.5, -300.0, -200.0, 40.0, 98.0, 99.0, 100.0, 800.0])
    target = torch.tensor([0, 0, 1, 0, 1, 0, 1, 1])
    binary = getattr(classification, "Binary" + score)
    expected = binary()(logits.argsort().argsort() / 8, target).item()
    multilabel = getattr(classification, "Multilabel" + score)(2)
    multiclass = getattr(classification, "Multiclass" + score)(2, average="none")
    for size in (1, 8):
        both = logits[:, None].repeat(1, 2), target[:, None].repeat(1, 2)
        scores = [
            *in_batches(binary(), logits, target, size).values(),
            *in_batches(multilabel, *both, size).values(),
            [*in_batches(multiclass, torch.stack([-logits, logits], 1), target, size).values()][-1],
        ]
        assert scores == pytest.approx([expected] * 3)
