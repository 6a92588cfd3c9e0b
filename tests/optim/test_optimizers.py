import math
from collections import Counter

import pytest
import torch

import labrig
from tests.support import (
    AUTO,
    EVERY_STEP,
    RUN,
    add_parts,
    checkpoint,
    column,
    log,
    resumed_at,
    same,
    train,
    weights,
)


def operations(*overrides):
    """How often each of torch's operations runs in this training."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(*overrides)
    return Counter(event.name for event in profile.events())


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("{class: ConstantLearningRate, lr: 0.3}", [0.3] * 6),
        ("DecayLearningRate", [0.1 * (1 - epoch / 4) ** 0.9 for epoch in (0, 0, 1, 1, 2, 2)]),
        ("CosineLearningRate", [0.05 * (1 + math.cos(math.pi * step / 6)) for step in range(6)]),
        ("{class: MultiStepLR, milestones: [1, 2]}", [0.1, 0.1, 0.01, 0.01, 0.001, 0.001]),
        ("{class: PiecewiseConstantLearningRate, boundaries: [1, 4], values: [3, 2, 1]}", [3, 2, 2, 2, 1, 1]),
        (
            "{class: WarmupLR, steps: 3, origin_lr: {class: MultiStepLR, milestones: [2]}}",
            [1e-5] * 3 + [0.1, 0.01, 0.01],
        ),
        (
            "{class: BuitlinLearningRate, klass: StepLR, args: [1], kwargs: {gamma: 0.5}}",
            [0.1, 0.1, 0.05, 0.05, 0.025, 0.025],
        ),
        (
            "{class: LinearWarmup, steps: 1, origin_lr: {class: ReduceOnPlateau, patience: 2}}",
            [0.1] * 4 + [0.01] * 2,
        ),
    ],
)
def test_schedules(project, schedule, rates):
    scores = "structure.measurer={class: Scripted, scores: [1, 2, 2, 1, 3, 3]}"
    result = train(
        "points.size=16",
        EVERY_STEP,
        "validation.interval=1",
        scores,
        f"train.scheduler.learning_rate={schedule}",
    )
    assert column(result, "lr") == pytest.approx(rates)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamW"])
def test_the_faster_optimizer_kernels_change_no_bit(project, optimizer):
    add_parts("""
        class Deep(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.norm = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    """)
    settings = ["structure.builder.model={class: Deep, width: 37}", "train.scheduler.optimizer_args=null"]
    settings += [
        f"train.scheduler.optimizer={optimizer}",
        "train.scheduler.optimizer_args={lr: 0.01, weight_decay: 0.1}",
    ]
    loop = "train.scheduler.optimizer_args.foreach=false"
    chosen, plain = train(*settings), train(*settings, loop)
    assert same(weights(chosen.folder), weights(plain.folder))
    # In runs of their own, since a step takes another path under a profiler.
    assert operations(*settings, "train.steps=2")["aten::_foreach_add_"] > 0
    assert operations(*settings, "train.steps=2", loop)["aten::_foreach_add_"] == 0


@pytest.mark.parametrize("optimizer", ["{optimizer: SGD}", "{optimizer: AdamW, optimizer_args: {lr: 0.01}}"])
def test_a_fused_optimizer_skips_by_itself_what_the_host_would(project, optimizer):
    every_first = [
        "points.class=Watched",
        "points.size=160",
        "points.poison=[0, 20]",
        "train.data_loader.shuffle=false",
    ]
    settings = [*every_first, "structure.builder.model.norm=true", f"train.scheduler={optimizer}"]
    plain, fused = train(*settings), train(*settings, "train.scheduler.optimizer_args.fused=true")
    for name in ("last.weight", "norm.running_var", "norm.num_batches_tracked"):
        torch.testing.assert_close(
            weights(fused.folder)[name], weights(plain.folder)[name], rtol=1e-3, atol=1e-4
        )
    assert (fused.folder / "output.log").read_text().count("update skipped") == 6
    # Two of these three steps are spoilt, and the host still hands each to the kernel.
    counts = operations(*settings, "train.scheduler.optimizer_args.fused=true", "train.steps=3")
    assert (
        counts["aten::_fused_sgd_"] + counts["aten::_fused_adamw_"] == 1 + 3
    )  # after the trial on stand-ins


def test_an_optimizers_own_hooks_are_called(project):
    add_parts("""
        class Counting:
            def before_train(self, trainer):
                trainer.optimizers[""].register_step_post_hook(lambda *_: trainer.record("hooked", 1))
    """)
    assert train("hooks=[Counting]").history[-2]["hooked"] == 1


def test_the_average_is_what_is_validated_and_saved(project):
    plain = train("train.steps=3", "train.model_saver.save_interval=1")
    steps = [
        checkpoint(plain.folder / f"model/model_epoch_0_minibatch_{step}")["model"] for step in (1, 2, 3)
    ]
    averaged = labrig.load("points.yaml", ["train.steps=3", "train.ema=0.5", "validation.loss=true"])
    result = averaged.train()
    expected = {key: (steps[0][key] + steps[1][key]) / 4 + steps[2][key] / 2 for key in steps[0]}
    torch.testing.assert_close(weights(result.folder), expected)
    assert same(checkpoint(result.checkpoint)["trained_model"], steps[2])
    assert averaged.evaluate().scores == result.scores


def test_groups_keep_their_ratio_and_frozen_parts_do_not_move(project):
    common = ["structure.builder.model.norm=true", "train.frozen=[norm]"]
    schedule = "learning_rate: {class: MultiStepLR, milestones: [1]}"
    result = train(*common, f"train.scheduler={{parameter_groups: {{'*.bias': {{lr: 0.5}}}}, {schedule}}}")
    assert (column(result, "lr"), column(result, "lr_1")) == (pytest.approx([0.01]), pytest.approx([0.05]))
    assert weights(RUN)["norm.weight"].eq(1).all()
    assert weights(RUN)["norm.running_mean"].eq(0).all()
    with pytest.raises(labrig.InputError, match="did you mean `first`"):
        train("train.frozen=[frist]")


@pytest.mark.parametrize(
    ("optimizer", "option"),
    [("Adam", "amsgrad=true"), ("RMSprop", "centered=true"), ("RMSprop", "momentum=0.5")],
)
def test_an_option_that_needs_more_state_can_be_switched_on_at_a_resume(
    project, stopped_at, optimizer, option
):
    settings = ["train.scheduler.optimizer_args=null", f"train.scheduler.optimizer={optimizer}"]
    straight = train(*settings)
    stopped_at(7, *settings)
    changed = train(*settings, f"train.scheduler.optimizer_args.{option}", AUTO)
    assert resumed_at(changed.folder) == [7]
    assert all(one.isfinite().all() for one in weights(changed.folder).values())
    assert not same(weights(changed.folder), weights(straight.folder))


@pytest.mark.parametrize(
    ("keys", "changes", "warning"),
    [
        ("klass: OneCycleLR, kwargs: {max_lr: 1}", 12, None),
        ("klass: OneCycleLR, kwargs: {max_lr: 1, epochs: 3, steps_per_epoch: 4}", 12, None),
        ("klass: OneCycleLR, kwargs: {max_lr: 1, total_steps: 3}", 3, None),
        ("klass: OneCycleLR, kwargs: {max_lr: 1, total_steps: 8}", 8, "has 8 steps, but the run has 12"),
        ("klass: CyclicLR, args: [0.1, 1]", 12, None),
        ("klass: CosineAnnealingLR, args: [50]", 3, "the run ends before its `T_max` of 50"),
        ("klass: CosineAnnealingLR, args: [12], interval: step", 12, None),
    ],
)
def test_torchs_schedulers_run_on_the_clock_that_they_are_meant_for(project, keys, changes, warning):
    result = train(
        "points.size=32", EVERY_STEP, f"train.scheduler.learning_rate={{class: BuiltinLearningRate, {keys}}}"
    )
    assert len(set(column(result, "lr"))) == changes
    assert warning in log() if warning else "WARNING" not in log()


def test_the_final_evaluation_has_the_buffers_of_the_best_step(project):
    add_parts("""
        class Growing(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.register_buffer("seen", torch.zeros(0))
                self.register_buffer("shift", torch.zeros(()), persistent=False)

            def forward(self, batch, training=True):
                if self.training:
                    self.seen = torch.zeros(len(self.seen) + 1)
                    self.shift += 1
                loss, pred = super().forward(batch)
                metrics = {"seen": len(self.seen), "shift": self.shift.clone()}
                return (loss, pred, metrics) if training else pred
    """)
    settings = [
        "structure.builder.model={class: Growing, width: 8}",
        "structure.measurer=null",
        "train.ema=0.5",
    ]
    settings += [
        "train.model_saver={monitor: seen, mode: min}",
        "evaluation.data_loaders.test={dataset: ^points}",
    ]
    result = train(*settings)
    assert (result.evaluation["test"]["seen"], result.evaluation["test"]["shift"]) == (20, 20)
    assert (len(result.model.seen), result.model.shift) == (60, 60)


def test_a_schedules_method_get_momentum_is_its_own_business(project):
    add_parts("""
        class Steady:
            def get_learning_rate(self, epoch, step): return 0.1
            def get_momentum(self, epoch, step): return 0.1
    """)
    steady = train("train.steps=3", "train.scheduler.learning_rate=Steady")
    assert same(weights(steady.folder), weights(train("train.steps=3").folder))


def test_the_names_in_a_users_optimizer_do_not_change_how_it_is_stepped(project):
    add_parts("""
        class WithAttribute(torch.optim.SGD):
            joined = ()

        class Evaluating(torch.optim.SGD):
            def step(self, compute_loss):
                return super().step(compute_loss)
    """)
    plain = train("train.steps=3")
    for name in ("WithAttribute", "Evaluating"):
        scheduler = f"{{optimizer: {name}, optimizer_args: {{lr: 0.1, momentum: 0.9}}}}"
        result = train("train.steps=3", f"train.scheduler={scheduler}")
        assert same(weights(result.folder), weights(plain.folder)), name
