from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

import labrig
from tests.optim.support import STEPS, small
from tests.support import (
    add_parts,
    checkpoint,
    column,
    needs_muon,
    only_mistake,
    same,
    straight_and_resumed,
    train,
    weights,
    write,
)

TWO = """
    clip_norm: 0.3
    scheduler:
      learning_rate: {class: StepLR, step_size: 2}
      parts:
        body:
          parameters: [first]
          optimizer: AdamW
          optimizer_args: {lr: 0.01}
          learning_rate: {class: CosineAnnealingLR, interval: step}
"""
OWN = """
    import labrig

    class Own(labrig.Trainer):
        def build_optimizers(self):
            return {"mine": torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)}

    class Pair(labrig.Trainer):
        def build_optimizers(self):
            layers = {"first": self.model.first, "last": self.model.last}
            return {name: torch.optim.SGD(layer.parameters(), 0.1) for name, layer in layers.items()}

        def train_step(self, batches):
            self.optimize(batches, self.model, ["first", "last"])
"""


def without_scheduler(more=""):
    """points.yaml itself, as an import would bring its `scheduler` back."""
    with Path("points.yaml").open() as file:
        lines = [line for line in file if not line.strip().startswith(("scheduler", "optimizer"))]
    return write("bare.yaml", "".join(lines) + more)


def test_parts_equal_a_plain_loop_with_one_backward_pass(stopped_at):
    result, start = straight_and_resumed(stopped_at, small(TWO))
    model, rates = start.model, []
    rest = torch.optim.SGD(model.last.parameters(), lr=0.1, momentum=0.9)
    body = torch.optim.AdamW(model.first.parameters(), lr=0.01)
    by_epoch, by_step = StepLR(rest, 2), CosineAnnealingLR(body, STEPS)
    for _ in range(4):
        for batch in start.batches:
            rates.append((*by_epoch.get_last_lr(), *by_step.get_last_lr()))
            model.zero_grad()
            model(batch)[0].backward()
            torch.nn.utils.clip_grad_norm_([*model.last.parameters(), *model.first.parameters()], 0.3)
            rest.step()
            body.step()
            by_step.step()
        by_epoch.step()
    assert list(zip(column(result, "lr"), column(result, "body/lr"), strict=True)) == rates
    assert same(weights(result.folder), model.state_dict())


@pytest.mark.parametrize(
    "overrides",
    [
        ["precision=fp16"],
        ["precision=fp16", "train.non_finite_limit=null"],
        ["points={class: Watched, size: 24, poison: [9]}"],
        ["train.frozen=[first]", "train.unfreeze={first: 4}"],
        ["train.scheduler.learning_rate={class: LinearWarmup, steps: 4, origin_lr: CosineLearningRate}"],
    ],
)
def test_two_like_optimizers_equal_one(project, overrides):
    part = "{parameters: [first], optimizer: SGD, optimizer_args: {lr: 0.1, momentum: 0.9}}"
    file = small("")
    one, two = (
        train(*overrides, file=file),
        train(*overrides, f"train.scheduler.parts={{body: {part}}}", file=file),
    )
    assert list(checkpoint(two.checkpoint)["optimizers"]) == ["", "body"]
    assert same(weights(one.folder), weights(two.folder))


@needs_muon
def test_ndim_gives_a_part_only_the_matrices(project):
    result = train(file=small("scheduler: {parts: {muon: {parameters: ['*'], ndim: 2, optimizer: Muon}}}"))
    assert {name: one["parameters"] for name, one in checkpoint(result.checkpoint)["optimizers"].items()} == {
        "": [["first.bias", "last.bias"]],
        "muon": [["first.weight", "last.weight"]],
    }


@pytest.mark.parametrize(
    ("scheduler", "told"),
    [
        ("{parts: {a: {parameters: [frist], optimizer: SGD}}}", "parts.a: .*did you mean `first`"),
        (
            "{optimizer: null, optimizer_args: null, parts: {a: {parameters: [first], optimizer: SGD}}}",
            "no part has last.weight",
        ),
        ("{parts: {a: {learning_rate: CosineLearningRate}}}", "builds no optimizer `a`"),
        ("{parts: {a: {parameters: [first], optimizer: LBFGS}}}", "LBFGS computes the loss again"),
        (
            "{parameter_groups: {first: {lr: 1}}, parts: {a: {parameters: [first], optimizer: SGD}}}",
            "belongs to another optimizer",
        ),
    ],
)
def test_parts_that_do_not_fit_the_model_are_told_with_their_place(project, scheduler, told):
    with pytest.raises(labrig.InputError, match=rf"\.yaml:\d+:\d+: train.scheduler.*{told}"):
        train(file=small(f"scheduler: {scheduler}"))


def test_a_trainer_with_one_optimizer_of_any_name_needs_no_scheduler(project):
    add_parts(OWN)
    own = train(file=without_scheduler("trainer: Own\n"))
    assert same(weights(own.folder), weights(train().folder))


def test_a_missing_optimizer_is_still_a_mistake(project):
    assert "needs `scheduler`" in only_mistake(without_scheduler())
    assert "names no optimizer" in only_mistake(without_scheduler("trainer: Trainer\n"))


def test_a_trainers_optimizers_take_their_schedules_by_name_and_share_an_update(project):
    add_parts(OWN)
    parts = "train.scheduler={parts: {last: {learning_rate: {class: ExponentialLR, gamma: 0.5}}}}"
    result = train(parts, "logger.log_interval=20", file=without_scheduler("trainer: Pair\n"))
    assert (column(result, "first/lr"), column(result, "last/lr")) == ([0.1] * 3, [0.1, 0.05, 0.025])
    assert len(column(result, "first+last/loss")) == 3
