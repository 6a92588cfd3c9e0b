"""The tasks of one `srun` form a group, as the workers of one torchrun do."""

import os
import re
from collections.abc import Mapping

OPT_OUT = "LABRIG_IGNORE_SLURM"
FIRST_PORT, PORTS = 15000, 14000  # below those that the system hands out, and torchrun's


def slurm_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What torchrun would have set, or nothing unless this is one of several tasks of a job step."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")  # a batch script has only SLURM_NTASKS
    is_shell = "SLURM_PTY_PORT" in environment  # `srun --pty bash`, whose other tasks do nothing
    if int(tasks) < 2 or is_shell or environment.get(OPT_OUT, "0") not in ("", "0"):
        return {}
    hosts = environment["SLURM_STEP_NODELIST"]
    host = "127.0.0.1" if environment.get("SLURM_STEP_NUM_NODES") == "1" else first_host(hosts)
    # Jobs may share a machine, and so may the steps of one job.
    port = FIRST_PORT + (int(environment["SLURM_JOB_ID"]) * 101 + int(environment["SLURM_STEP_ID"])) % PORTS
    return {
        "RANK": environment["SLURM_PROCID"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "WORLD_SIZE": tasks,
        "MASTER_ADDR": environment.get("MASTER_ADDR", host),
        "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
    }


def first_host(hosts: str) -> str:
    """Of a list such as `rack[2-3]-gpu[07,09],login`, which gives `rack2-gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
