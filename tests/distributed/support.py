import json
import os
import socket
import sys
import time
from itertools import chain
from pathlib import Path

import pytest
import torch

from experiment.workflows.parallel import SHARDING_TORCH
from tests.forked import start_script
from tests.support import weights, write

TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
needs_sharding = pytest.mark.skipif(
    torch.__version__ < SHARDING_TORCH, reason=f"sharding needs torch {SHARDING_TORCH} or later"
)
IN_TURN = """
    import json, os, sys
    import labrig

    for job in json.loads(sys.argv[1]):
        os.environ["STOP_AT"] = str(job.pop("stop_at", "")) if os.environ["RANK"] == "1" else ""
        job.pop("stop_at", None)
        experiment = labrig.load(job.pop("file", "points.yaml"), job.get("overrides", []))
        experiment.evaluate(**job["evaluate"]) if "evaluate" in job else experiment.train()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def together(count, *jobs, fails=False):
    """Run the jobs one after another in one group of processes."""
    script = write("in_turn.py", IN_TURN)
    group = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = [str(script), json.dumps(jobs)]
    statuses, text = side_by_side([(words, group | {"RANK": str(rank)}) for rank in range(count)])
    assert [status != 0 for status in statuses] == [fails] * count, text
    return text


def side_by_side(starts):
    """Run scripts, each given as its words and its variables. Returns their statuses and messages."""
    logs = [[Path(f"together_{rank}.{kind}") for kind in ("out", "log")] for rank in range(len(starts))]
    for log in chain(*logs):
        log.write_text("")
    processes = [
        start_script(words, os.environ | variables, files)
        for (words, variables), files in zip(starts, logs, strict=True)
    ]
    deadline = time.monotonic() + 600
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    return [process.exitcode for process in processes], "".join(errors.read_text() for _, errors in logs)


def slurm_task(rank, tasks=2, **more):
    """Return the variables that srun gives a task. Each test gets a port of its own from the job's number."""
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_NODELIST": "localhost"}
    variables = step | {"NTASKS": tasks, "PROCID": rank, "LOCALID": rank} | more
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def job(name, *overrides, **more):
    return {"overrides": [f"name={name}", *overrides], **more}


def run(name):
    return Path("workspace", name, "version_0")


def process_count(name):
    return json.loads((run(name) / "run.json").read_text())["processes"]


def assert_close_weights(one, other):
    torch.testing.assert_close(weights(run(one)), weights(run(other)), rtol=1e-4, atol=1e-5)


def left_behind():
    """The other live processes that work in this folder, once they have had a moment to end."""
    for _ in range(50):
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if (entry / "cwd").readlink() == Path.cwd() and int(entry.name) != os.getpid():
                    found.append((entry / "cmdline").read_text())
            except OSError:
                continue
        found = [one for one in found if "from multiprocessing." not in one]  # the servers of tests.forked
        if not found:
            break
        time.sleep(0.1)
    return found
