"""Ending a run that hangs, wherever it hangs and whatever has become of its output."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.distributed.support import free_port, left_behind
from tests.forked import start_script
from tests.support import LABRIG, add_parts, saved

pytestmark = pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="looks for processes in /proc")

PARTS = """
    import ctypes, multiprocessing, sys
    from experiment.distributed import supervision

    supervision.PATIENCE_SECONDS = float(os.environ["PATIENCE"])
    supervision.SHORT_PATIENCE_SECONDS = 3

    def hang(kind):
        if kind in ("closed", "full"):
            reader, writer = os.pipe()
            os.dup2(writer, 2)
            if kind == "closed":
                os.close(reader)
        Path(os.environ["NAME"] + ".hangs").touch()
        if kind == "full":
            print("x" * 1_000_000, file=sys.stderr)
        elif kind == "slow":
            time.sleep(6)
        elif kind == "pool":  # Ending a pool sends SIGTERM to forks that have the run's handlers.
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1,))
            child.start()
            time.sleep(0.5)
            child.terminate()
            time.sleep(4)
        else:  # A mutex that is locked twice ignores signals, and PyDLL keeps Python's lock meanwhile.
            library = (ctypes.PyDLL if kind == "locked" else ctypes.CDLL)(None)
            mutex = ctypes.create_string_buffer(128)
            library.pthread_mutex_lock(mutex)
            library.pthread_mutex_lock(mutex)

    class Hang:
        def __init__(self, kind: str): self.kind = kind
        def after_step(self, trainer):
            if trainer.step == 7 and trainer.process_index == trainer.process_count - 1:
                hang(self.kind)

    class HangsInWorker(Points):
        def __getitem__(self, index):
            if index == 50 and torch.utils.data.get_worker_info():
                hang("locked")
            return super().__getitem__(index)
"""


class Started:
    """A run that will hang. Several are started side by side, since most of their time is waiting."""

    def __init__(self, name, kind, *words, patience=1000, count=1):
        self.name, self.folder = name, Path("workspace", name, "version_0")
        line = [LABRIG, "train", "points.yaml", f"name={name}", *words]
        if kind:
            line.append(f"hooks=[{{class: Hang, kind: {kind}}}]")
        variables = {"NAME": name, "PATIENCE": str(patience)}
        if count > 1:
            variables |= {
                "WORLD_SIZE": str(count),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free_port()),
            }
        self.processes = [
            start_script(line, os.environ | variables | {"RANK": str(rank)}, [f"{name}{rank}.log"] * 2)
            for rank in range(count)
        ]

    def signal_once_hung(self):
        deadline = time.monotonic() + 100
        while not Path(f"{self.name}.hangs").exists():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)
        os.kill(self.processes[0].pid, signal.SIGTERM)

    def statuses(self):
        for process in self.processes:
            process.join(60)
        return [process.exitcode for process in self.processes]

    @property
    def output(self):
        return Path(f"{self.name}0.log").read_text()

    @property
    def info(self):
        return json.loads((self.folder / "run.json").read_text())


@pytest.fixture
def start(project):
    add_parts(PARTS)
    runs = []

    def start_run(*arguments, **options):
        runs.append(Started(*arguments, **options))
        return runs[-1]

    yield start_run
    for run in runs:
        for process in run.processes:
            with suppress(ValueError):
                process.kill()


def test_a_signal_ends_a_run_that_hangs_and_saves_one_that_does_not(start):
    slow, full, pool = start("slow", "slow"), start("full", "full"), start("pool", "pool", patience=1)
    slow.signal_once_hung()
    slow.signal_once_hung()  # A launcher forwards a copy.
    native, locked = start("native", "native"), start("locked", "locked")
    collective = start("collective", "native", patience=3, count=2)
    for run in (full, collective, native, locked):
        run.signal_once_hung()
    time.sleep(3)
    for run in (native, locked):
        run.signal_once_hung()

    for run in (slow, full):
        assert run.statuses() == [128 + signal.SIGTERM], run.output
        assert saved(run.folder)[-1].endswith("minibatch_7")
    assert pool.statuses() == [0], pool.output
    for run in (native, collective):
        assert set(run.statuses()) == {1}, run.output
        assert "s after SIGTERM" in run.info["error"] and "in hang\n" in run.output
    assert locked.statuses() == [-signal.SIGVTALRM] and "in hang\n" in locked.output
    assert left_behind() == []


def test_hang_timeout_ends_a_run_whatever_it_hangs_in(start):
    runs = [start(kind, kind, "hang_timeout=5s") for kind in ("closed", "full")]
    in_worker = ["points={class: HangsInWorker, size: 160}", "train.data_loader.num_workers=1"]
    runs.append(start("worker", None, "hang_timeout=5s", *in_worker))
    locked = start("locked", "locked", "hang_timeout=5s")
    for run in runs:
        assert run.statuses() == [1], run.output
        assert Path(f"{run.name}.hangs").exists() and "no progress for 5 s" in run.info["error"]
    assert locked.statuses() == [-signal.SIGVTALRM]
    assert "no progress for 5 s" in locked.output and "in hang\n" in locked.output
    assert left_behind() == []
