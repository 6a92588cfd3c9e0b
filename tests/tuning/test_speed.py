"""`labrig find speed`. Its decisions are tested on simulated runs, and real runs spend their time asleep."""

import json
import multiprocessing
import random
import tempfile
from dataclasses import replace

import pytest

from concern.errors import RunError
from experiment.config import ExperimentConfig
from experiment.tuning.speed import SpeedFinder, as_overrides
from experiment.tuning.step_timing import RunFacts, Turn, WarmUp
from experiment.tuning.timed_run import RunFailed, TimedRun
from labrig import cli
from tests.forked import SERVER
from tests.support import add_parts, command, variant

WORKERS = "train.data_loader.num_workers"
BF16, LAYOUT, GRAPH, COMPILE = (
    "precision=bf16",
    "channels_last=true",
    "train.cuda_graph=true",
    "train.compile=true",
)
FACTS = RunFacts(
    device="cuda",
    half_precision="bf16",
    steps=100_000,
    workers={},
    precision="fp32",
    has_convolutions=True,
    has_many_blocks=False,
    channels_last=False,
    is_compiled=False,
    cuda_graph=False,
)


class Simulated:
    """A run whose model takes 0.1 s a step, times the factor of each of its overrides."""

    facts = FACTS
    data_seconds = 0.0
    start_seconds = 1.0

    def __init__(self, overrides, factors, noise):
        self.overrides, self.noise, self.turns = overrides, noise, 0
        self.model_seconds = 0.1
        for override in overrides:
            self.model_seconds *= factors.get(override, 1)
        self.workers = int(dict(override.split("=") for override in overrides).get(WORKERS, 0))
        self.facts = replace(self.facts, workers={WORKERS: self.workers})

    def start(self):
        self.warm_up = WarmUp(1.0, self.model_seconds, [{"loss": 1.0}], str(BF16 in self.overrides), True)

    def take_turn(self):
        self.turns += 1
        if self.workers:
            seconds = max(self.model_seconds, self.data_seconds / self.workers)
        else:
            seconds = self.model_seconds + self.data_seconds
        return Turn(seconds * self.noise(), 1 - self.model_seconds / seconds, True)

    def close(self):
        pass

    def fail(self, reason, **options):
        failure = RunFailed(reason, **options)
        failure.run = self
        raise failure


def advise(factors, kind=Simulated, noise=lambda: 1):
    return SpeedFinder(lambda overrides: kind(overrides, factors, noise), cores=32).find()


def busy_machine(seed):
    """Each turn is slowed by up to a factor of two, on top of a load that drifts."""
    rng, load = random.Random(seed), 1.0

    def noise():
        nonlocal load
        load *= rng.lognormvariate(0, 0.1)
        return load * rng.uniform(1, 2)

    return noise


def test_noise_is_no_gain_and_hides_no_large_one():
    assert sum(bool(advise({}, noise=busy_machine(seed)).gains) for seed in range(1000)) <= 2
    found = [as_overrides(advise({GRAPH: 0.5}, noise=busy_machine(seed)).settings) for seed in range(200)]
    assert sum(GRAPH in overrides for overrides in found) >= 195


def test_gains_add_up_and_a_quicker_step_gets_more_workers():
    class Loading(Simulated):
        data_seconds = 0.25

    advice = advise({GRAPH: 0.5, BF16: 0.5, LAYOUT: 0.97, COMPILE: 1.2}, Loading)
    assert as_overrides(advice.settings) == [f"{WORKERS}=16", GRAPH, BF16]
    assert advice.speedup == pytest.approx(0.35 / 0.025)
    assert [gain.settings for gain in advice.gains if gain.changes_bits] == [{"precision": "bf16"}]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, [COMPILE]),
        ({"has_many_blocks": True}, ["train.compile.blocks=true"]),
        ({"steps": 1300}, []),  # It would save 65 s.
        ({"is_compiled": True}, []),
    ],
)
def test_compiling_is_proposed_where_the_run_repays_its_start(facts, expected):
    class Compiling(Simulated):
        def start(self):
            super().start()
            self.warm_up = self.warm_up._replace(seconds=100 if self.model_seconds < 0.1 else 1)

    Compiling.facts = replace(FACTS, **facts)
    advice = advise({COMPILE: 0.5, "train.compile.blocks=true": 0.5}, Compiling)
    assert as_overrides(advice.settings) == expected


@pytest.mark.parametrize("fault", ["start", "turn", "after it was kept", "other loss", "not finite"])
def test_a_faulty_setting_is_dropped_and_the_others_are_kept(fault):
    class Faulty(Simulated):
        def start(self):
            super().start()
            if BF16 in self.overrides:
                if fault == "start":
                    self.fail("fails")
                loss = 2.0 if fault == "other loss" else 1.0
                self.warm_up = self.warm_up._replace(losses=[{"loss": loss}], is_finite=fault != "not finite")

        def take_turn(self):
            if BF16 in self.overrides and self.turns == {"turn": 1, "after it was kept": 7}.get(fault):
                self.fail("fails")
            return super().take_turn()

    advice = advise({GRAPH: 0.5, BF16: 0.5}, Faulty)
    assert (as_overrides(advice.settings), advice.speedup) == ([GRAPH], 2)


def test_a_far_slower_setting_gets_one_turn():
    slow_turns = []

    class Counted(Simulated):
        def take_turn(self):
            slow_turns.append(BF16 in self.overrides)
            return super().take_turn()

    assert not advise({BF16: 20}, Counted).gains
    assert sum(slow_turns) == 1


def test_runs_that_do_not_fit_together_are_timed_one_at_a_time():
    in_memory = set()

    class Large(Simulated):
        def start(self):
            if in_memory - {self}:
                self.fail("runs out of memory", lacks_memory=True)
            in_memory.add(self)
            super().start()

        def take_turn(self):
            self.start()
            return super().take_turn()

        def close(self):
            in_memory.discard(self)

    assert as_overrides(advise({BF16: 0.5}, Large).settings) == [BF16]
    assert not in_memory


@pytest.fixture
def sleepy(project, monkeypatch, tmp_path):
    """Gives the project parts that sleep, and checks that no file or process outlasts the test."""
    add_parts("""
        print("a word from the user's code")

        class Sleepy(Points):
            def __getitem__(self, index):
                time.sleep(0.06)
                return super().__getitem__(index)

            def data_fingerprint(self):
                return {"x": self.x}

        class Slow(Net):
            def __init__(self, width: int, seconds: float = 0.06, in_bf16: str = "same"):
                super().__init__(width)
                self.seconds, self.in_bf16 = seconds, in_bf16

            def forward(self, batch, training=True):
                fault = self.in_bf16 if torch.is_autocast_enabled("cpu") else "same"
                if fault == "raises":
                    raise TypeError("no bfloat16 here")
                if fault == "crashes":
                    os._exit(1)
                time.sleep({"hangs": 1000, "quick": 0.005}.get(fault, self.seconds))
                return super().forward(batch, training)

        class Listed:
            def get_learning_rate(self, epoch, step):
                return [0.01, 0.01, 0.01][step]
    """)
    variant("""
        structure: {builder: {model: {class: Slow, width: 4}}}
        train: {data_loader: {batch_size: 1}, epochs: 5}
    """)
    get_context = multiprocessing.get_context
    # The server has torch imported. The manual's example spawns its processes.
    monkeypatch.setattr(
        multiprocessing, "get_context", lambda method: SERVER if method == "spawn" else get_context(method)
    )
    warm = SERVER.Process(target=int)  # The server's own files are made now, and elsewhere.
    warm.start()
    warm.join()
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    files, children = set(project.iterdir()), set(multiprocessing.active_children())
    yield
    assert set(project.iterdir()) - files <= {project / "__pycache__"}
    assert not list(temporary.glob("labrig-*"))
    assert set(multiprocessing.active_children()) <= children


def find(capfd, *words):
    assert cli.run(["find", "speed", "variant.yaml", *words], None) == 0
    return capfd.readouterr()


def test_workers_are_found_for_a_dataset_that_sleeps(sleepy, capfd):
    printed = find(
        capfd, "points={class: Sleepy, size: 160}", "structure.builder.model.in_bf16=raises", "--json"
    )
    advice = json.loads(printed.out)
    (override,) = advice["overrides"]
    assert override.startswith(f"{WORKERS}=") and advice["speedup"] > 1.2
    assert "stay the same" in printed.err and "it fails: TypeError: no bfloat16 here" in printed.err


def test_no_gain_is_claimed_where_there_is_none(sleepy, capfd):
    # The turns take more steps than the schedule has.
    printed = find(capfd, "--steps=3", "train.scheduler.learning_rate=Listed", "--json")
    assert json.loads(printed.out) == {"overrides": [], "speedup": 1.0}
    assert "trying precision=bf16" in printed.err


def test_a_setting_that_changes_the_bits_is_marked(sleepy, capfd):
    printed = find(capfd, "structure.builder.model={class: Slow, width: 4, seconds: 0.13, in_bf16: quick}")
    assert BF16 in printed.out.split()
    assert [line.split()[-1] for line in printed.err.splitlines() if line.startswith(BF16)] == ["change"]


@pytest.mark.parametrize(("fault", "reason"), [("hangs", "was stopped"), ("crashes", "ends its process")])
def test_a_run_that_hangs_or_crashes_is_ended(sleepy, fault, reason):
    run = TimedRun(ExperimentConfig("variant.yaml"), [BF16, f"structure.builder.model.in_bf16={fault}"])
    run.patience = 2 if fault == "hangs" else None
    with pytest.raises(RunFailed, match=reason):
        run.start()


def test_a_failure_with_the_users_own_settings_has_its_traceback(sleepy, capfd):
    with pytest.raises(RunError, match=r"(?s)parts.py.*no bfloat16 here"):
        find(capfd, BF16, "structure.builder.model.in_bf16=raises")


@pytest.mark.parametrize(("words", "flag"), [("speed --debug", "--debug"), ("lr --json", "--json")])
def test_a_flag_that_cannot_apply_is_named(project, words, flag):
    assert f"leave out {flag}" in command("find", *words.split(), "points.yaml", status=2).stderr
