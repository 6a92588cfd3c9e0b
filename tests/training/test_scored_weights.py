"""The weights that are updated, scored, saved and returned are the ones that the user means."""

import pytest
import torch
from torch import nn

import labrig
from concern.errors import RunError
from concern.meters import PhaseTimer
from experiment.distributed.group import Group
from experiment.distributed.parallelism import Parallelism
from experiment.training.device_step import DeviceStep
from experiment.training.settings import TrainSettings
from tests.support import (
    AUTO,
    add_parts,
    assert_same_run,
    checkpoint,
    column,
    resumed_at,
    same,
    train,
    weights,
)

MODEL, OPTIMIZER = "structure.builder.model", "train.scheduler.optimizer"
PARTS = '''
    class Drift(nn.Module):
        """Each update raises each weight by the learning rate, which half precision cannot show."""

        def __init__(self, dtype: torch.dtype, slope: float = 1.0):
            super().__init__()
            self.slope = slope
            self.early, self.late, self.fixed = (nn.Parameter(torch.ones(2, dtype=dtype)) for _ in range(3))
            self.tied = self.early

        def forward(self, batch, training=True):
            loss = -((self.early + self.tied) / 2 + self.late + self.fixed).float().sum() * self.slope
            return (loss, None) if training else batch["x"]

    class Gliding(torch.optim.SGD):
        """In eval mode, the weights are halfway back to where they started."""

        def __init__(self, params, lr: float):
            super().__init__(params, lr)
            self.is_training = False

        def move(self, is_training, weight):
            if is_training != self.is_training:
                for parameter, state in self.state.items():
                    parameter.detach().lerp_(state["start"], weight)
            self.is_training = is_training

        def train(self):
            self.move(True, -1.0)

        def eval(self):
            self.move(False, 0.5)

        def step(self):
            assert self.is_training
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter].setdefault("start", parameter.detach().clone())
            super().step()

    class Switching:
        def before_step(self, trainer):
            trainer.optimizers[""].train()

        def after_step(self, trainer):
            trainer.optimizers[""].eval()

    class Zeroing:
        def after_step(self, trainer):
            if trainer.step == 30:
                trainer.module.early.data[0] = 0

    class Total:
        higher_is_better = True

        def validate_measure(self, batch, output):
            return output.sum().item()

        def gather_measure(self, raws, logger):
            return {"total": sum(raws)}

    class Raising:
        def __init__(self, point: str, by: float):
            self.by = by
            setattr(self, point, self.raise_bias)

        def before_train(self, trainer):
            pass

        def raise_bias(self, trainer, scores=None):
            trainer.module.last.bias.data += self.by
'''


@pytest.fixture(autouse=True)
def parts(project):
    add_parts(PARTS)


def drift(dtype, optimizer="SGD", rate=2**-12):
    return [
        f"{MODEL}={{class: Drift, dtype: {dtype}}}",
        f"train.scheduler={{optimizer: {optimizer}, optimizer_args: {{lr: {rate}}}}}",
        *([f"{OPTIMIZER}_args.momentum=0"] if optimizer == "SGD" else []),
        "train={steps: 64, frozen: [fixed, late], unfreeze: {late: 32}, model_saver: {save_interval: 100}}",
    ]


@pytest.mark.parametrize(
    ("dtype", "precision", "optimizer"),
    [
        ("bfloat16", "fp32", "SGD"),
        ("bfloat16", "bf16", "Adam"),
        ("bfloat16", "fp16", "SGD"),
        ("float16", "fp32", "Adam"),
        ("float16", "bf16", "SGD"),
    ],
)
def test_updates_too_small_for_half_precision_add_up_and_resume_exactly(
    stopped_at, dtype, precision, optimizer
):
    settings = [*drift(dtype, optimizer), f"precision={precision}"]
    straight = train(*settings)
    final = weights(straight.folder)
    assert {name: value[0].item() for name, value in final.items()} == {
        "early": 1 + 2**-6,
        "tied": 1 + 2**-6,
        "late": 1 + 2**-7,
        "fixed": 1,
    }
    assert {value.dtype for value in final.values()} == {getattr(torch, dtype)}
    assert same(final, straight.module.state_dict())
    stopped_at(45, *settings)
    resumed = train(*settings, AUTO)
    assert resumed_at(resumed.folder) == [45]
    assert_same_run(straight.folder, resumed.folder)
    masters = checkpoint(resumed.checkpoint)["optimizers"][""]["master_weights"]
    assert same(masters, checkpoint(straight.checkpoint)["optimizers"][""]["master_weights"])
    assert masters.keys() == {"early", "late"}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gradient_too_small_for_float16_is_not_lost(precision):
    settings = [*drift("float16", rate=2**14), f"{MODEL}.slope={2**-26:.30f}", f"precision={precision}"]
    assert train(*settings).module.early.tolist() == [1 + 2**-6] * 2


def test_a_write_into_a_half_precision_weight_is_kept():
    assert train(*drift("bfloat16"), "hooks=[Zeroing]").module.early.tolist() == [34 * 2**-12, 1 + 2**-6]


def test_an_optimizer_with_a_closure_trains_half_precision_weights():
    add_parts("""
        class Half(Net):
            def __init__(self):
                super().__init__(4)
                self.bfloat16()

            def forward(self, batch, training=True):
                return super().forward(batch | {"x": batch["x"].bfloat16()}, training)
    """)
    scheduler = "train.scheduler={optimizer: LBFGS, optimizer_args: {lr: 0.3, max_iter: 5}}"
    result = train(f"{MODEL}=Half", scheduler, "train.steps=4", "train.data_loader.batch_size=160")
    assert result.scores["dev"]["accuracy"] > 0.9


@pytest.mark.parametrize(("dtype", "hooks"), [("float32", []), ("bfloat16", []), ("float32", ["Switching"])])
def test_an_optimizers_eval_mode_gives_the_saved_and_returned_weights(dtype, hooks):
    result = train(*drift(dtype, "Gliding"), f"hooks={hooks}")
    assert result.module.early.tolist() == weights(result.folder)["early"].tolist() == [1 + 2**-7] * 2
    assert same(labrig.load_model(result.folder).state_dict(), result.module.state_dict())


@pytest.mark.parametrize("ema", ["null", 0.9])
def test_an_optimizers_eval_mode_is_scored_and_disturbs_no_bit_of_training(stopped_at, ema):
    settings = ["train.scheduler={optimizer: Gliding, optimizer_args: {lr: 0.1}}", "structure.measurer=Total"]
    settings += [f"train.ema={ema}", "train.epochs=1"]
    straight = train(*settings, "validation.interval=3")
    assert labrig.load("points.yaml", settings).evaluate().scores == straight.scores
    stopped_at(7, *settings)
    assert same(weights(train(*settings, AUTO).folder), weights(straight.folder))
    assert same(train(*settings, AUTO).module.state_dict(), weights(straight.folder))


@pytest.mark.parametrize(
    ("point", "by", "ema"),
    [("after_train", 9, "null"), ("after_train", -9, 0.5), ("after_validation", -9, "null")],
)
def test_scores_are_those_of_the_saved_weights_when_a_hook_changes_them(point, by, ema):
    plain = ["structure.measurer=Total", f"train.ema={ema}", "train.epochs=1"]
    settings = [*plain, f"hooks=[{{class: Raising, point: {point}, by: {by}}}]"]
    untouched, result = train(*plain), train(*settings)
    assert torch.equal(result.module.last.bias, untouched.module.last.bias + by)
    assert same(weights(result.folder), result.module.state_dict())
    assert same(train(*settings, AUTO).module.state_dict(), result.module.state_dict())
    assert column(result, "total", "dev") == [untouched.scores["dev"]["total"], result.scores["dev"]["total"]]
    for name, wanted in [("final", result), ("best", result if by > 0 else untouched)]:
        scored = labrig.load("points.yaml", [*settings, f"evaluation.resume={name}"]).evaluate()
        assert scored.scores == checkpoint(result.folder / "model" / name)["scores"] == wanted.scores
    longer = train(*settings, AUTO, "train.epochs=2")
    assert same(weights(longer.folder), weights(train(*settings, "train.epochs=2").folder))


class Remembering(nn.Linear):
    """It keeps buffers in each of the ways that layers do."""

    def __init__(self):
        super().__init__(2, 2)
        for name in ("written", "replaced"):
            self.register_buffer(name, torch.zeros(2))
        self.register_buffer("transposed", torch.zeros(2, 3).T, persistent=False)
        self.register_buffer("growing", torch.zeros(0, 2))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("late", None)
        self.has_cache = False

    def forward(self, x):
        if not self.has_cache:
            self.register_buffer("cache", torch.ones(2), persistent=False)
            self.has_cache = True
        self.calls += 1
        self.written += x[0]
        self.transposed += x[0]
        self.replaced = self.replaced + x[0]
        self.growing = torch.cat([self.growing, x])
        if self.calls >= 4:
            self.late = x[0] if self.late is None else self.late + x[0]
        return super().forward(x).sum()


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_update_leaves_every_buffer_as_it_was(fused):
    def buffers_after(values):
        model = Remembering()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        settings, device = TrainSettings(data_loader=None), torch.device("cpu")
        step = DeviceStep(model, settings, "fp32", device, Parallelism(Group()), PhaseTimer())
        for value in values:
            step(optimizer, model, [torch.full((1, 2), value)], [1])
        return dict(model.named_buffers())

    spoilt = buffers_after([torch.nan, 1.0, 2.0, 3.0, torch.nan, 4.0, torch.nan, 5.0])
    assert same(spoilt, buffers_after([1.0, 2.0, 3.0, 4.0, 5.0]))
    assert spoilt["late"].tolist() == [9, 9]


class Queueing(nn.Linear):
    """Its large buffers are a mask, a queue, and a queue that is first used for a negative input."""

    def __init__(self):
        super().__init__(2, 2)
        self.norm = nn.BatchNorm1d(2)
        for name in ("mask", "queue", "late"):
            self.register_buffer(name, torch.zeros(1 << 17, 2))

    def forward(self, x):
        self.queue[0] += x[0]
        if x[0, 0] < 0:
            self.late[0] = x[0]
        return super().forward(self.norm(x)).sum()


@pytest.mark.parametrize("fused", [False, True])
def test_only_the_large_buffers_that_the_first_update_changes_are_copied(fused):
    model = Queueing()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    settings, device = TrainSettings(data_loader=None), torch.device("cpu")
    step = DeviceStep(model, settings, "fp32", device, Parallelism(Group()), PhaseTimer())
    for value in (torch.nan, 1.0, torch.nan, 2.0):
        step(optimizer, model, [torch.full((2, 2), value)], [1])
    assert model.queue[0].tolist() == [3, 3]
    assert model.norm.running_mean.tolist() == pytest.approx([0.29, 0.29])
    assert [len(values) for values in step.backup.save().other_values] == [model.queue.numel()]
    step.backup.require_finite_constants()
    step(optimizer, model, [torch.tensor([[-1, torch.nan]] * 2)], [1])
    with pytest.raises(RunError, match="NaN or infinity in the buffer `late`"):
        step.backup.require_finite_constants()


def test_half_precision_gradients_are_accumulated_in_single_precision():
    model = nn.Linear(1, 1, dtype=torch.bfloat16)
    settings, device = TrainSettings(data_loader=None), torch.device("cpu")
    step = DeviceStep(model, settings, "fp32", device, Parallelism(Group()), PhaseTimer())
    batches = [torch.tensor([value], dtype=torch.bfloat16) for value in (256, *[1] * 8, 0)]
    step(torch.optim.SGD(model.parameters()), model, batches, [1] * 10)
    assert (model.weight.grad.item(), model.bias.grad.item()) == (264, 10)
