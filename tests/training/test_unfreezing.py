import pytest
import torch

import labrig
from tests.support import (
    AUTO,
    Start,
    assert_same_run,
    checkpoint,
    log,
    resumed_at,
    same,
    train,
    variant,
    weights,
)

GRADUAL = """
    define: [{name: points, class: Points, size: 32}]
    structure: {builder: {model: {norm: true}}}
    train:
      data_loader: {shuffle: false}
      frozen: [first, norm]
      unfreeze: {norm: 3, first: 1.5 epochs}
      scheduler:
        optimizer: AdamW
        optimizer_args: {lr: 0.01}
        parameter_groups: {first: {lr: 0.001}}
        learning_rate: {class: CosineAnnealingLR, interval: step}
      model_saver: {trainable_only: true, save_interval: 2}
"""


@pytest.fixture
def gradual(project):
    return variant(GRADUAL)


def test_unfreezing_equals_a_plain_loop(gradual):
    start = Start()
    result = labrig.load(gradual, {"hooks": [start]}).train()
    model = start.model
    groups = [
        {"params": [*model.norm.parameters(), *model.last.parameters()]},
        {"params": list(model.first.parameters()), "lr": 0.001},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for step, batch in enumerate(3 * start.batches):
        model.norm.requires_grad_(step >= 3).train(step >= 3)
        model.first.requires_grad_(step >= 6)
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()
        scheduler.step()
    assert same(weights(result.folder), model.state_dict())


@pytest.mark.parametrize("stop", [2, 3, 4, 7])
def test_a_small_checkpoint_resumes_on_either_side_of_an_unfreezing(gradual, stopped_at, stop):
    straight = train("name=straight", "train.ema=0.5", file=gradual)
    stopped = stopped_at(stop, "train.ema=0.5", file=gradual)
    (path,) = (stopped.folder / "model").glob(f"*_minibatch_{stop}")
    left_out = {name.split(".")[0] for name in checkpoint(path)["left_out"]}
    assert left_out == {name for name, step in {"norm": 3, "first": 6}.items() if stop <= step}
    resumed = train(AUTO, "train.ema=0.5", file=gradual)
    assert resumed_at(resumed.folder) == [stop]
    assert_same_run(straight.folder, resumed.folder)
    assert log(resumed.folder).count("is unfrozen") == 2


def test_a_best_from_before_the_unfreezing_is_scored_with_the_weights_that_it_had(gradual):
    loader = {"dataset": {"class": "Points", "size": 16}, "batch_size": 16}
    settings = {
        "validation.interval": 2,
        "structure.measurer": {"class": "Scripted", "scores": [1] + [0] * 9},
        "evaluation": {"data_loaders": {"test": loader}, "loss": True},
    }
    longer = labrig.load(gradual, settings).train()
    assert "first.weight" in checkpoint(longer.folder / "model" / "best")["left_out"]
    whole = labrig.load(gradual, settings | {"train.model_saver.trainable_only": False}).train()
    assert longer.evaluation["test"]["loss"] == whole.evaluation["test"]["loss"]


def test_every_pattern_that_unfreezes_nothing_is_told(project):
    with pytest.raises(labrig.InputError) as caught:
        train(file=variant("train:\n  frozen: [first]\n  unfreeze: {frist: 1, last: 2}"))
    assert all(
        one in str(caught.value) for one in ("variant.yaml:4", "`first`", "nothing of `last` is frozen")
    )


def test_an_unfreezing_after_the_end_gets_a_warning(gradual):
    assert "ends before `first` is unfrozen" in log(train("train.epochs=1", file=gradual).folder)
