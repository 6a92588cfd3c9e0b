"""Finding out whether this process is one of the tasks of an `srun`, which together form one run.

SLURM never removes its variables. So a job step's variables are inherited by the commands typed in its
shell, and by the steps and batch jobs that are started from there. The variables therefore show only that
there may be a group. To find out, labrig examines the process that SLURM started, `SLURM_TASK_PID`.
"""

import os
import re
from collections.abc import Mapping

from experiment.distributed.procfs import (
    ProcessStatus,
    ancestors,
    read_initial_environment,
    read_proc_file,
    read_status,
)

IGNORE_SLURM_VARIABLE = "LABRIG_IGNORE_SLURM"

# These ports lie below torchrun's, and below those that the operating system hands out.
FIRST_PORT = 15000
PORT_COUNT = 14000


def slurm_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables that torchrun would have set for this SLURM task.

    The result is empty unless this process is one of several tasks of a job step.
    """
    task_count = environment.get("SLURM_STEP_NUM_TASKS", "1")  # A batch script has only SLURM_NTASKS.
    if int(task_count) < 2 or environment.get(IGNORE_SLURM_VARIABLE, "0") not in ("", "0"):
        return {}
    if is_in_batch_script(environment) or is_typed_in_shell(environment):
        return {}
    if environment.get("SLURM_STEP_NUM_NODES") == "1":
        host = "127.0.0.1"
    else:
        host = first_host(environment["SLURM_STEP_NODELIST"])
    # Jobs may share a machine, and so may the steps of one job, so the port depends on both ids.
    step_number = int(environment["SLURM_JOB_ID"]) * 101 + int(environment["SLURM_STEP_ID"])
    return {
        "RANK": environment["SLURM_PROCID"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "WORLD_SIZE": task_count,
        "MASTER_ADDR": environment.get("MASTER_ADDR", host),
        "MASTER_PORT": environment.get("MASTER_PORT", str(FIRST_PORT + step_number % PORT_COUNT)),
    }


def first_host(hosts: str) -> str:
    """Return the first name in a SLURM host list, such as `rack2-gpu07` for `rack[2-3]-gpu[07,09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def is_in_batch_script(environment: Mapping[str, str]) -> bool:
    """Return whether this process evidently runs directly in an sbatch script, and not under an `srun`.

    A script that was submitted from within a job step inherits that step's variables, and would otherwise be
    mistaken for one of several tasks.
    """
    # For a batch script, SLURM resets the list of this machine's tasks, SLURM_GTIDS, to the single task 0.
    # A count of several tasks on this machine must then be inherited.
    if environment.get("SLURM_GTIDS") == "0" and environment.get("SLURM_NODEID") == "0":
        first_count = re.match(r"\d+", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        if first_count and int(first_count[0]) > 1:
            return True
    # The task's parent is slurmstepd, which shows in its title the step that it runs.
    task = read_task_status(environment)
    if task is None:
        return False
    return f"[{environment['SLURM_JOB_ID']}.batch]" in read_proc_file(task.parent_pid, "cmdline")


def is_typed_in_shell(environment: Mapping[str, str]) -> bool:
    """Return whether this process was evidently started from the interactive shell of `srun --pty`.

    The step's other tasks are shells without input, which end at once, so no other process will join.
    """
    if not may_be_pty_task(environment):
        return False
    task = read_task_status(environment)
    if task is not None and task.owns_terminal:
        candidates = [task, *ancestors()]  # A detached command no longer descends from the task.
    elif os.isatty(0):  # A container may hide the task, but only `--pty` makes the input a terminal.
        candidates = list(ancestors())
    else:
        return False
    return any(process.is_interactive_shell for process in candidates if process.pid != os.getpid())


def may_be_pty_task(environment: Mapping[str, str]) -> bool:
    """Return whether this process may belong to the one task to which `srun --pty` gives a terminal.

    `SLURM_PTY_PORT` does not prove it, since every `srun` typed in that terminal inherits the variable.
    """
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0":
        return False
    task = read_task_status(environment)
    return task is None or task.has_terminal


def read_task_status(environment: Mapping[str, str]) -> ProcessStatus | None:
    """Return the status of the process that SLURM started, or None if /proc does not show it."""
    pid = environment.get("SLURM_TASK_PID")
    return read_status(int(pid)) if pid else None


def read_task_environment(environment: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables that this SLURM task was started with, or None if /proc does not show them."""
    pid = environment.get("SLURM_TASK_PID")
    return read_initial_environment(int(pid)) if pid else None
