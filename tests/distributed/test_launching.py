"""Starting, stopping and failing, through the real launchers."""

import json
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.distributed.support import TORCHRUN, free_port, job, left_behind, run, together
from tests.support import (
    AUTO,
    HARD,
    ROOT,
    RUN,
    add_parts,
    assert_same_run,
    command,
    resumed_at,
    rows,
    variant,
)

pytestmark = pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="looks for processes in /proc")

MISHAP = """
    class Mishap:
        '''Befalls the second process once, while the first may be busy for a long time.'''

        def __init__(self, kind: str, busy: bool = False):
            self.kind, self.busy = kind, busy

        def after_step(self, trainer):
            if trainer.step != 7 or not Path("armed").exists():
                return
            if not trainer.process_index:
                return time.sleep(600 * self.busy)
            time.sleep(0.2)
            Path("armed").rename("fired")
            Path("fired").write_text(str(time.time()))
            if self.kind == "raise":
                raise ValueError("a bad sample")
            os.kill(os.getppid() if self.kind.startswith("launcher") else os.getpid(),
                    signal.SIGTERM if self.kind == "launcher_term" else signal.SIGKILL)
"""


@pytest.fixture
def armed(project):
    add_parts(MISHAP)
    Path("armed").touch()


def facts(folder=RUN):
    return json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize(
    ("kind", "first_words", "error"),
    [
        ("raise", "ValueError: a bad sample", "process 1 failed: ValueError"),
        ("die", "process 1 died", "process 1 died"),
    ],
)
def test_one_failure_ends_a_busy_process_too_and_is_told_first(armed, kind, first_words, error):
    hook = f"hooks=[{{class: Mishap, kind: {kind}, busy: true}}]"
    told = command("train", "points.yaml", "-g", 2, hook, "--num-workers", 1, status=1).stderr
    assert time.time() - float(Path("fired").read_text()) < 25  # torch's launcher would wait for 30
    assert first_words in next(line for line in told.splitlines() if "rror" in line and "raise" not in line)
    assert told.count("Traceback") == (RUN / "output.log").read_text().count("Traceback") == (kind == "raise")
    assert ("in the component at" in told) == (kind == "raise")
    assert facts()["status"] == "failed" and facts()["error"].startswith(error)
    assert not left_behind()


def test_a_killed_launcher_or_worker_changes_no_bit(armed):
    file = variant(HARD.replace("[Interrupt]", "[]"))
    words = [file, "train.model_saver.save_interval=2", "--resume", "auto"]
    mishap = "hooks=[{{class: Mishap, kind: {}, busy: {}}}]".format

    command("train", *words, "-n", "killed", "--nproc", 2, mishap("launcher", True), status=-signal.SIGKILL)
    assert not left_behind()
    again = ["train.model_saver.save_interval=2", AUTO]
    together(2, *(job(name, *again, file=str(file)) for name in ("killed", "straight")))

    Path("armed").touch()
    restarting = [
        TORCHRUN,
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    done = command(
        "--", ROOT / "train.py", *words, "--name", "restarted", mishap("die", False), program=restarting
    )
    assert done.stdout.count("Run folder") == done.stderr.count("finished at step") == 1
    assert resumed_at(run("killed")) == resumed_at(run("restarted")) == [6]
    assert not left_behind()

    assert_same_run(run("straight"), run("killed"))
    assert_same_run(run("straight"), run("restarted"))


def test_a_signal_to_the_launcher_saves_and_says_how_to_resume(armed):
    hooks = "hooks=[{class: Mishap, kind: launcher_term}, {class: Interrupt, pause: 0.05}]"
    done = command("train", "points.yaml", "-g", 2, hooks, status=128 + signal.SIGTERM)
    assert done.stdout.count("To resume") == 1 and "rror" not in done.stderr
    assert facts()["status"] == "stopped" and list(RUN.glob(f"model/*_minibatch_{facts()['step']}"))
    assert not left_behind()


def test_two_machines_share_one_run_and_one_time_limit_stops_both(project):
    agent = [
        TORCHRUN,
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    script = [str(ROOT / "train.py"), "points.yaml", "train.steps=1000000"]
    agents = [
        subprocess.Popen([*agent, f"--node-rank={rank}", *script, *limit])
        for rank, limit in enumerate([[], ["train.time_limit=12s"]])
    ]
    try:
        assert [one.wait(100) for one in agents] == [0, 0]
    finally:
        for one in agents:
            one.kill()
    assert (facts()["stopped_by"], facts()["processes"]) == ("the time limit", 2)
    assert list(RUN.parent.iterdir()) == [RUN]
    steps = [row["step"] for row in rows(RUN, "dev")]
    last = facts()["step"]  # whose validation may be owed
    assert steps in (list(range(20, last, 20)), list(range(20, last + 1, 20)))
    assert not left_behind()


def test_a_mistake_that_all_processes_meet_is_told_once(project):
    done = command("train", "points.yaml", "-g", 2, "points.size=5", status=2)
    assert (
        done.stderr.count("error: the dataset Points has 5 samples") == 1 and "Traceback" not in done.stderr
    )
    assert not Path("workspace").exists()


def test_a_port_in_use_is_told(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        told = command("train", "points.yaml", "-g", 2, "-p", port - 29600, status=2).stderr
    assert f"port {port} is in use" in told
