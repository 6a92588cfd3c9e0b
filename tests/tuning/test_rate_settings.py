"""Which keys of a schedule --lr, --epochs, `find lr` and a search take for its rate and its length."""

import pickle

import pytest

from concern.config.mistakes import ConfigError
from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.tuning.learning_rate import rate_paths
from experiment.tuning.search_check import check_search
from experiment.tuning.sweep import check_sweep
from labrig import flags
from labrig.commands.shared import load_config_from
from tests.support import add_parts, column, command, log, only_mistake, rows, train, variant, write

RATE, SCHEDULE = "train.scheduler.optimizer_args.lr", "train.scheduler.learning_rate"
PARTS = """
    class Peak:
        def __init__(self, peak: float = 0.3):
            self.peak = peak

        def get_learning_rate(self, epoch, step):
            return self.peak

    class Halving:
        def __init__(self, epochs: int, lr: float = 0.3):
            self.epochs, self.lr = epochs, lr

        def get_learning_rate(self, epoch, step):
            return self.lr / 2 ** (epoch // self.epochs)

    class Capped(torch.optim.lr_scheduler.LambdaLR):
        def __init__(self, optimizer, max_lr: float):
            rate = optimizer.param_groups[0]["lr"]
            super().__init__(optimizer, lambda epoch: min(1, max_lr / rate))

    class Floored(torch.optim.lr_scheduler.CosineAnnealingLR):
        def __init__(self, optimizer, lr: float):
            super().__init__(optimizer, 10, eta_min=lr)

    class Fixed(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer, max_lr: float):
            self.max_lr = max_lr
            super().__init__(optimizer)

        def get_lr(self):
            return [self.max_lr]
"""


@pytest.fixture(autouse=True)
def parts(project):
    add_parts(PARTS)


def with_flags(schedule, **values):
    flag_values = {flag: str(values[flag.key]) for flag in flags.TRAIN if flag.key in values}
    return load_config_from(["points.yaml"], [f"{SCHEDULE}={schedule}"], flag_values)


def search_rate(schedule):
    overrides = [f"{RATE}=log(1e-3,1)", f"{SCHEDULE}={schedule}"]
    return check_search(overrides, lambda words: ExperimentConfig("points.yaml", words))


@pytest.mark.parametrize(
    "schedule",
    [
        "{class: Halving, epochs: 2}",
        "{class: Fixed, max_lr: 0.3}",
        "{class: OneCycleLR, max_lr: 0.3, total_steps: 4, pct_start: 0.5}",
        "{class: BuiltinLearningRate, klass: OneCycleLR, kwargs: {max_lr: 0.3, pct_start: 0.5}}",
        "{class: Capped, max_lr: 0.3}",
    ],
)
def test_the_flag_gives_the_run_its_highest_rate(schedule):
    file = "points.yaml"
    overrides = [f"{SCHEDULE}={schedule}", "train.steps=4", "logger.log_interval=1"]
    command("train", file, *overrides, "--lr", "0.02", "--no-validate")
    assert max(row["lr"] for row in rows("workspace/points/version_0", "train")) == pytest.approx(0.02)


def test_a_key_that_is_only_named_like_a_rate_is_left_alone():
    assert with_flags("{class: Floored, lr: 0.001}", lr=0.02).settings.at_path(f"{SCHEDULE}.lr") == 0.001
    capped = "{class: Capped, max_lr: 0.3}"
    assert rate_paths(with_flags(capped)) == [RATE]
    assert [dimension.path for dimension in search_rate(capped).space.dimensions] == [RATE]


def test_a_rate_under_another_name_is_never_set_or_searched_in_vain():
    assert column(train(f"{SCHEDULE}=Peak", "train.steps=1"), "lr") == [0.3]
    with pytest.raises(InputError, match="--lr would do nothing: Peak"):
        with_flags("Peak", lr=0.02)
    with pytest.raises(InputError, match=f"Find it with `{SCHEDULE}=null`"):
        rate_paths(with_flags("Peak"))
    assert rate_paths(ExperimentConfig("points.yaml", [f"{SCHEDULE}=Peak", f"{SCHEDULE}=null"])) == [RATE]
    with pytest.raises(ConfigError, match="the schedule has a rate of its own"):
        search_rate("Peak")
    assert search_rate(f"{{class: Peak, peak: '${{{RATE}}}'}}").space.dimensions


def test_epochs_of_an_unknown_schedule_follow_the_flag_only_if_they_were_the_runs():
    assert with_flags("{class: Halving, epochs: 3}", epochs=8).settings.at_path(f"{SCHEDULE}.epochs") == 8
    with pytest.raises(InputError, match=r"`epochs: 2`, which may or may not .* `train\.epochs=8`"):
        with_flags("{class: Halving, epochs: 2}", epochs=8)


def test_an_experiment_with_flags_can_be_sent_to_a_finders_process():
    config = with_flags("{class: Halving, epochs: 3}", lr=0.02, num_workers=0, visualize="false")
    assert pickle.loads(pickle.dumps(config.loader_with({})))().yaml() == config.yaml()


@pytest.mark.parametrize(
    "schedule",
    [
        "{class: CosineLearningRate, lr: 0.01}",
        "{class: LinearWarmup, steps: 2, origin_lr: {class: CosineLearningRate, lr: 0.01}}",
        "{class: OneCycleLR, max_lr: 0.01}",
        "{class: Fixed, max_lr: 0.01}",
    ],
)
def test_a_rate_that_is_laid_over_a_schedule_with_its_own_is_refused(schedule):
    file = variant(f"train: {{scheduler: {{learning_rate: {schedule}}}}}")
    advice = [f"{path}=0.5" for path in rate_paths(ExperimentConfig(file))]
    assert len(advice) == 2 and ExperimentConfig(file, advice)
    assert advice[1].removesuffix("=0.5") in only_mistake(file, advice[0])
    later = write("later.yaml", "{import: [variant.yaml], train: {scheduler: {optimizer_args: {lr: 0.5}}}}")
    assert "`lr` from later.yaml:1" in only_mistake(later)


def test_no_sweep_trains_at_rates_that_are_overruled():
    def sweep(*words):
        return check_sweep([f"{RATE}=0.1,0.01", *words], lambda words: ExperimentConfig("points.yaml", words))

    assert len(sweep(f"{SCHEDULE}=CosineLearningRate")) == 2
    with pytest.raises(InputError, match="the schedule has a rate of its own"):
        sweep(f"{SCHEDULE}=Peak")
    with pytest.raises(InputError, match="would train alike"):
        sweep(f"{SCHEDULE}={{class: PiecewiseConstantLearningRate, boundaries: [2], values: [0.1, 0.01]}}")


def test_a_momentum_or_a_parts_rate_that_the_schedule_overrules_is_refused():
    cycle = f"{SCHEDULE}={{class: OneCycleLR, max_lr: 1}}"
    momentum = "train.scheduler.optimizer_args.momentum=0.5"
    assert "cycles the momentum" in only_mistake("points.yaml", cycle, momentum)
    assert ExperimentConfig("points.yaml", [cycle, momentum, f"{SCHEDULE}.cycle_momentum=false"])
    file = variant("train: {scheduler: {parts: {a: {parameters: [first], optimizer: SGD}}}}")
    assert "a rate of its own" in only_mistake(file, cycle, "train.scheduler.parts.a.optimizer_args.lr=0.5")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parameter_groups: {first: {lr: 1}}, learning_rate: {class: OneCycleLR, max_lr: 1}", "same rate"),
        ("learning_rate: {class: ReduceOnPlateau, min_lr: 1}", "would overrule the rate"),
        ("parts: {all: {parameters: ['*'], optimizer: Adam}}", "`optimizer` would do nothing"),
        (
            "learning_rate: CosineLearningRate, optimizer: null, optimizer_args: null, "
            "parts: {all: {parameters: ['*'], optimizer: Adam, learning_rate: ConstantLearningRate}}",
            "`learning_rate` would do nothing",
        ),
    ],
)
def test_other_settings_without_effect_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train(f"train.scheduler={{{settings}}}")


def test_only_the_cycled_one_of_the_betas_is_refused():
    cycle = [f"{SCHEDULE}={{class: OneCycleLR, max_lr: 1}}", "train.scheduler.optimizer=AdamW"]
    betas = "train.scheduler.optimizer_args.betas"
    assert "first of `betas`" in only_mistake("points.yaml", *cycle, f"{betas}=[0.5, 0.999]")
    assert ExperimentConfig("points.yaml", [*cycle, f"{betas}=[0.9, 0.95]"])


def test_a_rate_that_is_laid_over_groups_with_their_own_is_refused():
    groups = f"{{first: {{lr: 0.2}}, last: {{lr: '${{{RATE}}}'}}}}"
    file = variant("train: {steps: 1, scheduler: {parameter_groups: {first: {lr: 0.2}, last: {lr: 0.3}}}}")
    assert column(train(file=file), "lr") == [0.2]
    with pytest.raises(InputError, match="no parameter takes its rate"):
        train(f"{RATE}=0.5", file=file)
    file = variant(f"train: {{steps: 1, scheduler: {{parameter_groups: {groups}}}}}")
    assert column(train(f"{RATE}=0.5", file=file), "lr_1") == [0.5]


@pytest.mark.parametrize("steps", [4, 5])
def test_a_run_that_ends_while_warming_up_says_so(steps):
    train(f"{SCHEDULE}={{class: WarmupLR, steps: 4}}", f"train.steps={steps}")
    assert ("the warm-up has 4 steps" in log()) == (steps == 4)


def test_another_optimizer_keeps_the_arguments_that_it_takes():
    def arguments(*overrides, **values):
        flag_values = {flag: values[flag.key] for flag in flags.TRAIN if flag.key in values}
        config = load_config_from(["variant.yaml"], list(overrides), flag_values)
        return config.settings.train.scheduler.optimizer.arguments

    variant("train: {scheduler: {optimizer_args: {weight_decay: 0.5}}}")
    assert arguments(optimizer="AdamW") == {"lr": 0.1, "weight_decay": 0.5}
    assert arguments(optimizer="AdamW", lr="0.01") == {"lr": 0.01, "weight_decay": 0.5}
    choice = "train.scheduler.optimizer=RMSprop"
    assert arguments(f"{RATE}=0.2", choice) == {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.5}
    assert arguments("train.scheduler={optimizer: Adam, optimizer_args: {eps: 0.1}}") == {"eps": 0.1}
