"""Stopping a run while it waits for data."""

import json
import multiprocessing
import signal
from pathlib import Path

import pytest

from tests.support import AUTO, RUN, add_parts, assert_same_run, command, resumed_at, saved, train

PARTS = """
    class Hanging(Points):
        def __getitem__(self, index):
            if index == 20 and (action := os.environ.get("HANG")):
                if action == "signal":
                    os.kill(int(os.environ["MAIN"]), signal.SIGTERM)
                while True:
                    try:
                        time.sleep(100)
                    except Exception:  # as a download that is tried again
                        pass
            return super().__getitem__(index)

    class HangingStream:
        def __init__(self, size: int): self.points = Hanging(size)
        def __iter__(self): return map(self.points.__getitem__, range(len(self.points)))

    class SlowToStart(Points):
        def __init__(self, size: int):
            super().__init__(size)
            os.setsid()  # so that the signal reaches this run alone

        def __setstate__(self, state):
            Path("worker").write_text(str(os.getpid()))
            os.killpg(0, signal.SIGTERM)
            time.sleep(100)
"""
IN_ORDER = ["train.data_loader.shuffle=false", "train.epochs=1"]


@pytest.fixture
def hanging(project, monkeypatch):
    add_parts(PARTS)
    monkeypatch.setattr("experiment.training.stopping.DATA_SECONDS", 0.3)
    monkeypatch.setattr("data.loading.workers.STUCK_SECONDS", 0.05)

    def run(action, *overrides):
        with monkeypatch.context() as patch:
            patch.setenv("HANG", action)
            patch.setenv("MAIN", str(multiprocessing.current_process().pid))
            before = set(multiprocessing.active_children())
            result = train(*overrides)
        assert set(multiprocessing.active_children()) <= before
        return result

    return run


@pytest.mark.parametrize(("kind", "step"), [("Hanging", 2), ("HangingStream", 2)])
def test_a_signal_saves_a_run_whose_dataset_hangs(hanging, kind, step):
    words = [f"points={{class: {kind}, size: 40}}", *IN_ORDER]
    result = hanging("signal", *words)
    assert (result.status, result.stopped_by, result.step) == ("stopped", "SIGTERM", step)
    assert_same_run(train(*words, AUTO).folder, train(*words, "tag=straight").folder)
    assert resumed_at(RUN) == [step]


def test_a_signal_saves_a_run_whose_validation_worker_hangs(hanging):
    words = [
        "validation.data_loaders.dev={dataset: {class: Hanging, size: 40}, batch_size: 24, num_workers: 1}"
    ]
    result = hanging("signal", *words)
    assert (result.status, result.step) == ("stopped", 20)
    assert_same_run(train(*words, AUTO).folder, train(*words, "tag=straight").folder)


def test_the_time_limit_saves_a_run_whose_worker_hangs(hanging):
    train("train.steps=1", "tag=warm")  # so that no import takes from the limit
    words = ["points={class: Hanging, size: 40}", "train.data_loader.num_workers=1", "train.time_limit=4s"]
    result = hanging("silently", *words, *IN_ORDER)
    assert (result.status, result.stopped_by) == ("stopped", "the time limit")
    assert saved(RUN) == ["model_epoch_0_minibatch_2"]


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="looks for the worker in /proc")
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_signal_to_the_group_saves_a_run_whose_worker_is_starting(project, method):
    add_parts(PARTS)
    loader = f"{{dataset: {{class: SlowToStart, size: 8}}, num_workers: 1, start_method: {method}}}"
    words = ["train", "points.yaml", f"validation.data_loaders.dev={loader}"]
    done = command(*words, status=128 + signal.SIGTERM)
    assert "Traceback" not in done.stderr
    assert json.loads((RUN / "run.json").read_text())["status"] == "stopped"
    assert saved(RUN)[-1] == "model_epoch_0_minibatch_20"
    status = Path("/proc", Path("worker").read_text(), "status")
    assert not status.exists() or "zombie" in status.read_text()
