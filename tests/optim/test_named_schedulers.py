import pytest
from torch.optim import lr_scheduler as plain

import labrig
from tests.optim.support import STEPS, assert_like_a_plain_loop, small
from tests.support import AUTO, EVERY_STEP, RUN, add_parts, column, log, train

OWN = """
    class Halving(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer, total_steps: int):
            self.total_steps = total_steps
            super().__init__(optimizer)

        def get_lr(self):
            return [rate / 2 ** (3 * self.last_epoch // self.total_steps) for rate in self.base_lrs]

    def inverse(step):
        return 1 / (1 + step)

    class Power:
        def __init__(self, factor: float):
            self.factor = factor

        def __call__(self, step):
            return self.factor**step

    def decaying(optimizer, gamma: float):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
"""
CASES = {
    "{class: StepLR, step_size: 2}": (lambda o: plain.StepLR(o, 2), "epoch"),
    "CosineAnnealingLR": (lambda o: plain.CosineAnnealingLR(o, 4), "epoch"),
    "{class: torch.optim.lr_scheduler.MultiStepLR, milestones: [2, 7], interval: step}": (
        lambda o: plain.MultiStepLR(o, [2, 7]),
        "step",
    ),
    "{class: OneCycleLR, max_lr: [0.2, 0.1]}": (lambda o: plain.OneCycleLR(o, [0.2, 0.1], STEPS), "step"),
    "{class: SequentialLR, interval: step, milestones: [3], schedulers: "
    "[{class: LinearLR, total_iters: 3}, CosineAnnealingLR]}": (
        lambda o: plain.SequentialLR(
            o, [plain.LinearLR(o, total_iters=3), plain.CosineAnnealingLR(o, 9)], [3]
        ),
        "step",
    ),
    "{class: ChainedScheduler, schedulers: [{class: StepLR, step_size: 2}, "
    "{class: ExponentialLR, gamma: 0.9}]}": (
        lambda o: plain.ChainedScheduler([plain.StepLR(o, 2), plain.ExponentialLR(o, 0.9)]),
        "epoch",
    ),
    "{class: LambdaLR, lr_lambda: inverse, interval: step}": (
        lambda o: plain.LambdaLR(o, lambda step: 1 / (1 + step)),
        "step",
    ),
    "{class: LambdaLR, lr_lambda: [inverse, {class: Power, factor: 0.5}]}": (
        lambda o: plain.LambdaLR(o, [lambda epoch: 1 / (1 + epoch), lambda epoch: 0.5**epoch]),
        "epoch",
    ),
    "{class: ReduceLROnPlateau, patience: 0, threshold: 0.3}": (
        lambda o: plain.ReduceLROnPlateau(o, "max", patience=0, threshold=0.3),
        "validation",
    ),
    "Halving": (lambda o: plain.StepLR(o, 4, 0.5), "step"),
    "{class: decaying, gamma: 0.5}": (lambda o: plain.ExponentialLR(o, 0.5), "epoch"),
}


@pytest.mark.parametrize("schedule", CASES)
def test_rates_and_weights_equal_those_of_a_plain_loop_also_across_a_resume(stopped_at, schedule):
    add_parts(OWN)
    assert_like_a_plain_loop(stopped_at, schedule, *CASES[schedule])


def test_a_plateau_is_remembered_over_a_resume(stopped_at):
    measurer = "structure: {measurer: {class: Scripted, name: error, scores: [3, 4, 5, 1]}}\n"
    file = small("scheduler: {learning_rate: {class: ReduceLROnPlateau, patience: 1, factor: 0.5}}", measurer)
    stopped_at(7, file=file)
    assert column(train(AUTO, file=file), "lr") == [0.1] * 9 + [0.05] * 3


def test_a_group_that_a_hook_unfreezes_follows_the_scheduler(project):
    class Thaw:
        def before_step(self, trainer):
            trainer.model.first.requires_grad_(trainer.step >= 4)

    file = small("frozen: [first]\nscheduler: {learning_rate: {class: ExponentialLR, gamma: 0.5}}")
    result = labrig.load(file, {"hooks": [Thaw()]}).train()
    late = [row for row in result.history if "lr_1" in row]
    assert (
        [row["lr_1"] for row in late]
        == [row["lr"] for row in late]
        == [0.05] * 2 + [0.025] * 3 + [0.0125] * 3
    )


@pytest.mark.parametrize(
    ("schedule", "told"),
    [
        ("{class: OneCycleLR, max_lr: [1, 2]}", "OneCycleLR: .*max_lr"),
        ("{class: StepLR, step_size: 1, monitor: loss}", "remove `monitor`"),
        ("{class: ReduceLROnPlateau, interval: step}", "remove `interval`"),
        ("{class: StepLR, step_size: 1, interval: validation}", "takes no score"),
    ],
)
def test_a_scheduler_that_cannot_work_is_told_with_its_place(project, schedule, told):
    with pytest.raises(
        labrig.InputError, match=rf"variant.yaml:8:\d+: train.scheduler.learning_rate: .*{told}"
    ):
        train(file=small(f"scheduler: {{learning_rate: {schedule}}}"))


def test_a_length_that_looks_like_steps_gets_a_warning(project):
    result = train(file=small("scheduler: {learning_rate: {class: CosineAnnealingLR, T_max: 50}}"))
    assert "set `interval` to `step`" in log(result.folder)


def test_a_cycle_that_counts_samples_as_steps_is_refused_but_a_shortened_run_is_not(project):
    def rates(length, *overrides):
        file = small(f"scheduler: {{learning_rate: {{class: OneCycleLR, max_lr: 1, {length}}}}}")
        return column(train(EVERY_STEP, *overrides, file=file), "lr")

    with pytest.raises(labrig.InputError, match=r"`steps_per_epoch` of 24.* 12 steps.*`total_steps: 96`"):
        rates("epochs: 4, steps_per_epoch: 24")
    fitted = rates("")
    assert max(fitted) > 0.9 and fitted[-1] < 1e-4
    assert rates("epochs: 4, steps_per_epoch: 3") == fitted
    assert rates("epochs: 4, steps_per_epoch: 3", "train.steps=10") == fitted[:10]
    assert rates("epochs: 32, steps_per_epoch: 3") == rates("total_steps: 96")


def test_a_length_that_is_the_runs_steps_needs_an_interval(project):
    with pytest.raises(labrig.InputError, match="`T_max` is the run's 12 steps; set `interval`"):
        train(file=small("scheduler: {learning_rate: {class: CosineAnnealingLR, T_max: 12}}"))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("{class: StepLR, step_size: 2}", "StepLR moves on with each epoch; set its `interval`"),
        ("{class: OneCycleLR, max_lr: 1}", "OneCycleLR moves on with each step; set its `interval`"),
        ("{class: BuiltinLearningRate, klass: StepLR, args: [2]}", "StepLR moves on with each epoch; set"),
    ],
)
def test_a_default_interval_is_printed_and_a_given_one_is_not(project, schedule, message):
    file = small(f"scheduler: {{learning_rate: {schedule}}}")
    assert message in log(train(file=file).folder)
    assert "moves on" not in log(train("train.scheduler.learning_rate.interval=step", file=file).folder)


def test_a_length_that_is_taken_from_the_run_is_printed(project):
    result = train(file=small("scheduler: {learning_rate: CosineAnnealingLR}"))
    assert "CosineAnnealingLR takes its `T_max` of 4 from the run's length" in log(result.folder)


BY_SCORE = """
    class ByScore:
        def __init__(self, optimizer):
            self.group = optimizer.param_groups[0]

        def step(self, {parameters}):
            self.group["lr"] = {first_parameter} or 0.5

        def get_last_lr(self):
            return [self.group["lr"]]
"""
SCORES = "structure: {measurer: {class: Scripted, name: error, scores: [0.3, 0.2, 0.05, 0.01]}}\n"
AFTER_SCORES = [0.1, 0.3, 0.2, 0.05]


@pytest.mark.parametrize(
    ("parameters", "interval", "rates"),
    [
        ("metrics", "null", AFTER_SCORES),
        ("dev_error", "validation", AFTER_SCORES),
        ("dev_error=None", "validation", AFTER_SCORES),
        ("metrics=None", "epoch", [0.1, 0.5, 0.5, 0.5]),
        ("epoch=None, metrics=None", "null", [0.1, 0.5, 0.5, 0.5]),
    ],
)
def test_the_interval_says_whether_a_scheduler_gets_scores(project, parameters, interval, rates):
    add_parts(BY_SCORE.format(parameters=parameters, first_parameter=parameters.partition("=")[0]))
    file = small(f"scheduler: {{learning_rate: {{class: ByScore, interval: {interval}}}}}", SCORES)
    assert column(train(file=file), "lr")[::3] == rates


def test_a_step_that_needs_an_unknown_argument_is_refused_before_the_run(project):
    add_parts(BY_SCORE.format(parameters="dev_error", first_parameter="dev_error"))
    with pytest.raises(labrig.InputError, match="set `interval: validation`"):
        train(file=small("scheduler: {learning_rate: ByScore}"))
    assert not RUN.exists()


def test_a_plateau_of_a_score_whose_direction_is_unknown_needs_a_mode(project):
    file = small("scheduler: {learning_rate: {class: ReduceLROnPlateau, monitor: count, patience: 0}}")
    with pytest.raises(labrig.InputError, match=r"count.*mode"):
        train(file=file)
    result = train("train.scheduler.learning_rate.mode=max", file=file)
    assert "ReduceLROnPlateau follows the highest dev/count" in log(result.folder)
