"""Launchers' variables, networks, hangs, and builds of torch that lack something."""

import json
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.distributed.run import get_args_parser

from concern import parent_process
from concern.errors import InputError
from experiment.distributed.devices import device_of_process
from tests.distributed.support import TORCHRUN, free_port, job, side_by_side, slurm_task, together
from tests.support import LABRIG, ROOT, RUN, add_parts, command, log, train, write

pytestmark = pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="looks for processes in /proc")

MISHAPS = """
    class Stall:
        def __init__(self, seconds: float = 600, suspend: bool = False):
            self.seconds, self.suspend = seconds, suspend

        def after_step(self, trainer):
            if trainer.step == 7 and trainer.process_index == trainer.process_count - 1:
                Path("stalled").write_text(f"{os.getpid()} {time.time()}")
                os.kill(os.getpid(), signal.SIGSTOP) if self.suspend else time.sleep(self.seconds)

    class SignalTorchrun:
        def after_step(self, trainer):
            time.sleep(0.02)
            if trainer.step == 7 and trainer.process_index == 0:
                os.kill(os.getppid(), signal.SIGUSR1)
"""


@pytest.fixture(autouse=True)
def mishaps(project):
    add_parts(MISHAPS)


def facts():
    return json.loads((RUN / "run.json").read_text())


def test_a_gpu_is_found_without_local_rank_or_the_variable_is_named(monkeypatch):
    for name, value in {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "first", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("experiment.distributed.devices.choose_device", torch.device)
    with pytest.raises(InputError, match="set LOCAL_RANK"):
        device_of_process(torch.device("cuda"))
    for name, value in slurm_task(5, tasks=8, LOCALID=1).items():
        monkeypatch.setenv(name, value)
    assert device_of_process(torch.device("cuda")) == torch.device("cuda:1")


def test_half_of_a_launchers_variables_are_pointed_out(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    train("train.epochs=1")
    assert "without MASTER_ADDR and MASTER_PORT this process runs alone" in log()


def test_processes_that_gloo_cannot_connect_are_told_of_its_variable(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    assert "Set GLOO_SOCKET_IFNAME" in together(2, job("apart"), fails=True)


def test_a_busy_master_port_is_told():
    with socket.create_server(("", 0)) as taken:
        first = slurm_task(0) | {"MASTER_PORT": str(taken.getsockname()[1])}
        statuses, told = side_by_side([([LABRIG, "train", "points.yaml"], first)])
    assert statuses == [1] and "set MASTER_PORT to a free port" in told and "Traceback" not in told


@pytest.mark.parametrize("count", [1, 3])
def test_a_hang_ends_the_run_with_each_step_and_stack(count):
    settings = job("points", "hooks=[Stall]", "hang_timeout=3s")
    if count == 1:
        told = command("train", "points.yaml", *settings["overrides"], status=1).stderr
    else:
        told = together(count, settings, fails=True)
    assert time.time() - float(Path("stalled").read_text().split()[1]) < 20
    for text in (told, log()):
        assert re.search(
            rf"process {count - 1} on \S+, after step 6:\n(  .*\n)*.* in after_step\n.*sleep", text
        )
        assert (count == 1) != bool(
            re.search(r"process 0 on \S+, after step 6:\n(  .*\n)*.* in sync_processes", text)
        )
    assert told.count("error: there was no progress for 3 s") == 1
    assert facts()["status"] == "failed" and "no progress" in facts()["error"]


def test_without_a_timeout_a_hang_is_reported_once_and_waited_for():
    add_parts("from experiment.distributed import hangs\nhangs.WARNING_SECONDS = 2")
    told = together(2, job("points", "hooks=[{class: Stall, seconds: 5}]"))
    assert told.count("in after_step") == 1 and "set `hang_timeout`" in told
    assert facts()["status"] == "finished"


def test_a_suspended_process_is_named():
    def kill_once_reported():  # a launcher would, after 30 seconds
        while not (Path("stalled").exists() and facts()["status"] == "failed"):
            time.sleep(0.1)
        os.kill(int(Path("stalled").read_text().split()[0]), signal.SIGKILL)

    threading.Thread(target=kill_once_reported, daemon=True).start()
    told = together(2, job("points", "hooks=[{class: Stall, suspend: true}]", "hang_timeout=3s"), fails=True)
    assert "process 1 does not answer" in told


def test_sigusr1_saves_under_torchrun_as_the_docs_have_it():
    flag = re.search(r"--signals-to-handle[ =]\S+\w", (ROOT / "docs/processes.md").read_text())[0].split()
    if flag[0] not in get_args_parser().format_help():
        pytest.skip(f"this torchrun lacks {flag[0]}")
    torchrun = [
        TORCHRUN,
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        *flag,
    ]
    words = ["--", ROOT / "train.py", "points.yaml", "hooks=[SignalTorchrun]", "train.epochs=1000"]
    command(*words, program=torchrun, status=1)
    assert facts()["stopped_by"] == "SIGUSR1" and list(RUN.glob(f"model/*_minibatch_{facts()['step']}"))


LACKING = """
    import sys, torch, torch.distributed as dist

    # A build without distributed has only these.
    for name in set(dir(dist)) - {"is_available", "ProcessGroup"}:
        if not name.startswith("__") and not isinstance(getattr(dist, name), type(sys)):
            delattr(dist, name)
    dist.is_available = lambda: False

    from labrig.cli import main
    main()
"""


def test_the_template_trains_and_scores_on_a_torch_without_distributed():
    script = [str(write("lacking.py", LACKING))]
    command("new", "mine", program=script)
    command("train", "mine/experiment.yaml", "train.epochs=1", program=script)
    assert "accuracy" in command("eval", "mine/experiment.yaml", program=script).stdout
    told = command("train", "mine/experiment.yaml", "-g", 2, program=script, status=2).stderr
    assert "no `torch.distributed`" in told


def test_ctrl_c_is_not_sent_on_to_a_child_on_windows(monkeypatch):
    sent = []
    monkeypatch.setattr(os, "kill", lambda *arguments: sent.append(arguments))
    parent_process.pass_signal(7, signal.SIGINT)
    monkeypatch.setattr(sys, "platform", "win32")
    parent_process.pass_signal(8, signal.SIGINT)
    assert sent == [(7, signal.SIGINT)]


def test_a_worker_that_collects_garbage_survives_an_earlier_runs_group():
    add_parts("""
        import gc

        gc.disable()  # so that the first run's group is still there when the second forks

        class Collecting(Points):
            def __getitem__(self, index):
                if torch.utils.data.get_worker_info() and index < 2:
                    gc.collect()
                return super().__getitem__(index)
    """)
    forking = ["points={class: Collecting, size: 16}", "train.epochs=1", "train.data_loader.num_workers=1"]
    together(2, job("first", *forking), job("second", *forking))
    assert json.loads(Path("workspace/second/version_0/run.json").read_text())["status"] == "finished"


def test_no_garbage_is_collected_between_a_fork_and_the_start_of_the_worker():
    add_parts("""
        import gc

        enabled_at_fork = []
        os.register_at_fork(after_in_child=lambda: enabled_at_fork.append(gc.isenabled()))

        class Checking(Points):
            def __getitem__(self, index):
                if torch.utils.data.get_worker_info():
                    assert enabled_at_fork == [False] and gc.isenabled()
                return super().__getitem__(index)
    """)
    together(2, job("forks", "points={class: Checking, size: 16}", "train.data_loader.num_workers=1"))
    assert json.loads(Path("workspace/forks/version_0/run.json").read_text())["status"] == "finished"
