import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch

from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.tuning import batch_size, memory
from experiment.tuning.learning_rate import RATES, only_loss, range_test, rate_paths
from experiment.tuning.loss_curve import LossCurve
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
        assert LossCurve(RATES, np.random.default_rng(seed).normal(2, 0.1, len(RATES))).suggest_rate() is None


@pytest.mark.parametrize(("fits", "expected"), [(5, 5), (100, 96), (10**6, 160)])
def test_the_largest_batch_is_found_from_above_and_below(project, monkeypatch, fits, expected):
    add_parts(f"""
        class Hungry(Net):
            def forward(self, batch, training=True):
                torch.empty(2**60 * (len(batch["y"]) > {fits}), dtype=torch.uint8)
                return super().forward(batch, training)
    """)
    config = ExperimentConfig("points.yaml", ["structure.builder.model={class: Hungry, width: 4}"])

    def attempt(config, size, shows_warnings):
        return batch_size.try_size(
            lambda: config.with_overrides({batch_size.BATCH_SIZE_PATH: size}), size, "error"
        )

    # The next test has the processes and the real limit.
    monkeypatch.setattr(batch_size, "try_size_in_new_process", attempt)
    monkeypatch.setattr(batch_size, "limit_to_free_memory", lambda: None)
    assert batch_size.find_size_limit(config).size == expected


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


def test_a_group_whose_rate_equals_the_optimizers_keeps_it(project):
    add_parts("""
        class Rates:
            def after_step(self, trainer):
                with open("rates", "a") as file:
                    print(*(group["lr"] for group in trainer.optimizers[""].param_groups), file=file)
    """)
    overrides = [f"{RATE}=0.001", "train.scheduler.parameter_groups={last: {lr: 0.001}}", "hooks=[Rates]"]
    range_test(ExperimentConfig("points.yaml", overrides))
    main_rates, group_rates = np.loadtxt("rates").T
    assert (main_rates == RATES[: len(main_rates)]).all() and set(group_rates) == {0.001}


def test_an_error_ends_the_range_test_only_if_the_weights_caused_it(project):
    add_parts("""
        class Fragile(Net):
            def forward(self, batch, training=True):
                if self.last.weight.abs().max() > 1:
                    raise FloatingPointError("the weights are too large")
                return super().forward(batch, training)

        class Bug:
            def after_step(self, trainer):
                if trainer.step == 60:
                    raise ValueError("a bug")
    """)
    curve = range_test(
        ExperimentConfig("points.yaml", ["structure.builder.model={class: Fragile, width: 32}"])
    )
    assert 0.01 < curve.rates[-1] < 10
    with pytest.raises(ValueError, match="a bug"):
        range_test(ExperimentConfig("points.yaml", ["hooks=[Bug]"]))


def test_a_term_that_is_named_like_a_total_loss_is_not_taken_for_one():
    assert only_loss({"net/loss": 3.0, "net/aux/loss": 1.0, "net/grad_norm": 2.0}, ["net"]) == 3.0
    with pytest.raises(InputError, match="a step has loss, critic/loss"):
        only_loss({"loss": 3.0, "critic/loss": 1.0}, ["", "critic"])


def test_a_bug_that_speaks_of_memory_is_not_taken_for_the_limit(project, monkeypatch):
    add_parts("""
        class Slots(Net):
            def forward(self, batch, training=True):
                raise RuntimeError("the replay buffer is out of memory slots")
    """)
    config = ExperimentConfig("points.yaml", ["structure.builder.model={class: Slots, width: 4}"])
    monkeypatch.setattr(batch_size, "limit_to_free_memory", lambda: None)
    with pytest.raises(RuntimeError, match="replay buffer"):
        batch_size.try_size(lambda: config, 8, "error")


def test_an_allocation_that_fails_in_a_worker_is_a_lack_of_memory():
    loader = torch.utils.data.DataLoader(
        [2**60], collate_fn=lambda sizes: torch.empty(sizes, dtype=torch.uint8), num_workers=1
    )
    with pytest.raises(RuntimeError) as caught:
        next(iter(loader))
    assert memory.MemoryMonitor().is_out_of_memory(caught.value)


def test_only_a_recent_kill_by_the_kernel_explains_an_error(tmp_path, monkeypatch):
    counters = tmp_path / "vmstat"
    monkeypatch.setattr(memory, "KERNEL_COUNTERS", counters)
    monkeypatch.setattr(memory, "RECENT_SECONDS", -1)
    counters.write_text("pgfault 9\noom_kill 4\n")
    monitor, error = memory.MemoryMonitor(), RuntimeError("a worker has died")
    assert not monitor.is_out_of_memory(error)
    counters.write_text("pgfault 9\noom_kill 5\n")
    monitor.after_step(None)
    assert monitor.is_out_of_memory(error) and not monitor.is_out_of_memory(KeyError("a bug"))
    monitor.after_step(None)
    assert not monitor.is_out_of_memory(error)
