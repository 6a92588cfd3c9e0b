"""Finding this process's rank from the launcher's environment variables, before a process group exists."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from concern.errors import InputError
from concern.share import Share
from experiment.distributed.slurm import IGNORE_SLURM_VARIABLE, read_task_environment, slurm_variables

REQUIRED_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
OPTIONAL_VARIABLES = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")
LAUNCHER_VARIABLES = (*REQUIRED_VARIABLES, *OPTIONAL_VARIABLES)
SLURM_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS")

# While a process is in a group, this variable holds its process id and the variables that gave it its rank.
RESERVED_RANK_VARIABLE = "LABRIG_RESERVED_RANK"


def launcher_variables() -> dict[str, str]:
    """Return RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and, if known, LOCAL_RANK for this process.

    They come from a launcher such as torchrun, or are derived from SLURM's variables. Without a launcher, the
    dict is empty.
    """
    environment = unreserved_environment()
    if is_ranked_by_slurm():
        return slurm_variables(environment)
    if not has_launcher_variables(environment):
        return {}
    return {name: environment[name] for name in (*REQUIRED_VARIABLES, "LOCAL_RANK") if name in environment}


def has_launcher_variables(environment: Mapping[str, str]) -> bool:
    """Return whether all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are set."""
    return all(name in environment for name in REQUIRED_VARIABLES)


def is_ranked_by_slurm() -> bool:
    """Return whether this process takes its rank from SLURM's variables, and not from RANK and WORLD_SIZE.

    That is so if it is one of several tasks of an `srun`, and no launcher such as torchrun runs inside the
    task. RANK may have been exported before `srun`, and is then the same in every task. So SLURM's ranks also
    apply if an inherited WORLD_SIZE equals the number of tasks, or is 1, as in some container images.
    """
    environment = unreserved_environment()
    slurm = slurm_variables(environment)
    if not slurm:
        return False
    if not has_launcher_variables(environment):
        return True
    task_count = int(slurm["WORLD_SIZE"])
    if has_launcher_inside_task(environment, task_count):
        return False
    world_size = int(environment["WORLD_SIZE"])
    # A WORLD_SIZE of 1 that was set inside the task may be meant to keep the tasks apart, or may come from a
    # container image. `require_one_launcher` refuses it.
    return world_size == task_count or (world_size == 1 and "WORLD_SIZE" not in set_inside_task(environment))


def set_inside_task(environment: Mapping[str, str]) -> set[str]:
    """Return the names of the launcher's variables that were set or changed after this SLURM task started.

    The rest were inherited from the shell that ran `srun`. The set is empty if /proc does not show the task.
    """
    initial = read_task_environment(environment)
    if initial is None:
        return set()
    return {
        name for name in LAUNCHER_VARIABLES if name in environment and environment[name] != initial.get(name)
    }


def has_launcher_inside_task(environment: Mapping[str, str], task_count: int) -> bool:
    """Return whether a launcher inside this SLURM task gave this process its rank, as in `srun torchrun`.

    A script that only sets LOCAL_RANK or MASTER_PORT is no launcher, since an inherited RANK is then still
    the same in every task. `task_count` is the number of SLURM tasks.
    """
    world_size = int(environment["WORLD_SIZE"])
    if read_task_environment(environment) is None:
        # /proc does not show the task, as in a container. Only a launcher can start more processes than there
        # are tasks. A group of one is taken to be inherited, since it would hide the other tasks.
        return world_size > 1 and ("TORCHELASTIC_RUN_ID" in environment or world_size > task_count)
    names = set_inside_task(environment)
    if names & {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"}:
        return True
    if world_size == 1:
        return False
    # A launcher's first process has RANK=0, which looks inherited if the task inherited that value too.
    return "RANK" in names or ("WORLD_SIZE" in names and world_size != task_count)


def require_one_launcher() -> None:
    """Raise InputError if a WORLD_SIZE that no launcher set contradicts the number of srun's tasks."""
    environment = unreserved_environment()
    slurm = slurm_variables(environment)
    if not slurm or is_ranked_by_slurm() or has_launcher_inside_task(environment, int(slurm["WORLD_SIZE"])):
        return
    raise InputError(
        f"srun started {slurm['WORLD_SIZE']} tasks, but WORLD_SIZE is {environment['WORLD_SIZE']}; to make "
        "the tasks one run, unset WORLD_SIZE. If RANK and WORLD_SIZE are right, set "
        f"{IGNORE_SLURM_VARIABLE}=1"
    )


@contextmanager
def reserving_rank() -> Iterator[None]:
    """Within the block, prevent subprocesses from using this process's rank as their own.

    A labrig command that a hook starts, for example, inherits RANK and would try to join the process group.
    An environment variable marks the rank as taken, so that the command runs as a single process instead.
    """
    previous = os.environ.get(RESERVED_RANK_VARIABLE)
    variables = {name: os.environ.get(name) for name in (*LAUNCHER_VARIABLES, *SLURM_STEP_VARIABLES)}
    os.environ[RESERVED_RANK_VARIABLE] = json.dumps({"pid": os.getpid(), "variables": variables})
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(RESERVED_RANK_VARIABLE, None)
        else:
            os.environ[RESERVED_RANK_VARIABLE] = previous


def unreserved_environment() -> Mapping[str, str]:
    """Return the environment variables, without any launcher's variables that belong to an ancestor process.

    An ancestor marks variables such as RANK as its own with `reserving_rank`.
    """
    if RESERVED_RANK_VARIABLE not in os.environ:
        return os.environ
    reservation = json.loads(os.environ[RESERVED_RANK_VARIABLE])
    if reservation["pid"] == os.getpid():
        return os.environ
    environment = dict(os.environ)
    for names in (LAUNCHER_VARIABLES, SLURM_STEP_VARIABLES):
        # If any value differs, a new launcher or srun has started this process.
        if all(environment.get(name) == reservation["variables"].get(name) for name in names):
            for name in names:
                environment.pop(name, None)
    return environment


def is_launched() -> bool:
    """Return whether a launcher such as torchrun or srun has started this process as one of a group."""
    return is_connected() or bool(launcher_variables())


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in unreserved_environment()


def is_connected() -> bool:
    """Return whether torch's default process group exists, without importing torch."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def current_rank() -> Share:
    """Return this process's rank and the world size, which are 0 and 1 for a single process."""
    if is_connected():
        import torch.distributed as dist

        return Share(dist.get_rank(), dist.get_world_size())
    if variables := launcher_variables():
        return Share(int(variables["RANK"]), int(variables["WORLD_SIZE"]))
    return Share()


def declared_local_rank() -> int | None:
    """Return the local rank that torchrun, SLURM or Open MPI gives this process, or None if none does."""
    environment = unreserved_environment()
    slurm = slurm_variables(environment)
    is_slurm_task = slurm.get("RANK") == str(current_rank().rank)
    if is_slurm_task and is_ranked_by_slurm():  # An inherited LOCAL_RANK would be the same in every task.
        return int(slurm["LOCAL_RANK"])
    if is_slurm_task and has_inherited_local_rank(environment):
        return int(slurm["LOCAL_RANK"])
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if name in environment:
            return int(environment[name])
    return int(slurm["LOCAL_RANK"]) if is_slurm_task else None


def has_inherited_local_rank(environment: Mapping[str, str]) -> bool:
    """Return whether a script inside this SLURM task set RANK, but left an inherited LOCAL_RANK."""
    names = set_inside_task(environment)
    return "LOCAL_RANK" in environment and "RANK" in names and not names & set(OPTIONAL_VARIABLES)


def local_rank() -> int:
    """Return this process's rank on its machine. If the launcher gives no local rank, use the global rank."""
    if not is_launched():
        return 0
    declared = declared_local_rank()
    return current_rank().rank if declared is None else declared
