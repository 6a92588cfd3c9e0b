import multiprocessing
from pathlib import Path

import numpy as np
import pytest

from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.tuning import batch_size
from experiment.tuning.learning_rate import RATES, LossCurve, range_test, rate_paths
from labrig.commands.find import find_batch_size
from tests.forked import SERVER
from tests.support import add_parts, command, train, variant

RATE = "train.scheduler.optimizer_args.lr"


def test_the_suggested_rate_trains_and_nothing_is_left(project):
    before = set(project.iterdir())
    done = command("find", "lr", "points.yaml", f"{RATE}=1e-6")
    assert set(project.iterdir()) - before <= {project / "__pycache__"}
    assert done.stderr.count("*") > 50 and "1e-3" in done.stderr
    assert train(*done.stdout.split()).scores["dev"]["accuracy"] > 0.93


def test_the_rate_rises_whatever_the_schedule_and_a_group_keeps_its_own(project):
    add_parts("""
        class Rates:
            def after_step(self, trainer):
                with open("rates", "a") as file:
                    print(*(group["lr"] for group in trainer.optimizers[""].param_groups), file=file)
    """)
    file = variant("""
        train:
          scheduler:
            parameter_groups: {last: {lr: 0.001}}
            learning_rate: {class: LinearWarmup, steps: 50, origin_lr: {class: CosineLearningRate, lr: 0.1}}
        hooks: [Rates]
    """)
    curve = range_test(ExperimentConfig(file))
    main, own = np.loadtxt("rates").T
    assert len(curve.rates) > 100 and (main == RATES[: len(main)]).all() and set(own) == {0.001}
    assert rate_paths(ExperimentConfig(file)) == [RATE, "train.scheduler.learning_rate.origin_lr.lr"]


def test_a_rate_that_no_parameter_takes_is_not_suggested(project):
    groups = "train.scheduler.parameter_groups={'*': {lr: 0.001}}"
    with pytest.raises(InputError, match="no parameter takes its rate"):
        range_test(ExperimentConfig("points.yaml", [groups]))


def test_noise_suggests_no_rate():
    for seed in range(20):
        assert LossCurve(RATES, np.random.default_rng(seed).normal(2, 0.1, len(RATES))).suggestion() is None


@pytest.mark.parametrize(("fits", "expected"), [(5, 5), (100, 96), (10**6, 160)])
def test_the_largest_batch_is_found_from_above_and_below(project, monkeypatch, fits, expected):
    add_parts(f"""
        class Hungry(Net):
            def forward(self, batch, training=True):
                torch.empty(2**60 * (len(batch["y"]) > {fits}), dtype=torch.uint8)
                return super().forward(batch, training)
    """)
    config = ExperimentConfig("points.yaml", ["structure.builder.model={class: Hungry, width: 4}"])

    def attempt(config, size, is_first):
        return batch_size.try_steps(lambda: config.with_overrides({batch_size.PATH: size}), size, "error")

    monkeypatch.setattr(batch_size, "attempt", attempt)  # the next test has the processes and the real limit
    monkeypatch.setattr(batch_size, "limit_to_free_memory", lambda: None)
    assert batch_size.find_limit(config).size == expected


def test_a_batch_past_the_machines_memory_is_an_error_that_is_caught(project, monkeypatch):
    add_parts("""
        class Hungry(Net):
            def forward(self, batch, training=True):
                memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
                # Never touched, so without a limit the system would grant both.
                count = 2 * (len(batch["y"]) - 1)
                self.kept = [torch.empty(int(memory * 0.6), dtype=torch.uint8) for _ in range(count)]
                return super().forward(batch, training)
    """)
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: SERVER)  # it has torch imported
    overrides = ["structure.builder.model={class: Hungry, width: 4}", "train.data_loader.batch_size=2"]
    assert find_batch_size(ExperimentConfig("points.yaml", overrides)) == "train.data_loader.batch_size=1"
    assert not Path("workspace").exists()
