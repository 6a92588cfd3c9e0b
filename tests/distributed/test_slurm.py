"""Which processes form a group, under SLURM and with a launcher's variables that are only inherited."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from concern.errors import InputError
from experiment.distributed import rendezvous
from experiment.distributed.ranks import current_rank, is_launched, local_rank, reserving_rank
from experiment.distributed.slurm import first_host, slurm_variables
from experiment.workflows.throwaway import call_in_new_process
from tests.distributed.support import free_port, job, process_count, side_by_side, slurm_task, together
from tests.support import LABRIG, RUN, add_parts, train, write

pytestmark = [
    pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="looks at processes in /proc"),
    pytest.mark.usefixtures("project"),
]

TELL_RANK = """
    import json
    from pathlib import Path

    from experiment.distributed.ranks import current_rank, local_rank

    Path("rank.part").write_text(json.dumps([*current_rank(), local_rank()]))
    Path("rank.part").rename("rank.json")
"""
# This starts a task as slurmstepd does. With `--pty`, the task leads a session that has a terminal.
START_TASK = """
    import os, sys

    kind, *command = sys.argv[1:]
    pid = os.forkpty()[0] if kind == "pty" else os.fork()
    if pid == 0:
        os.execvpe(command[0], command, {"SLURM_TASK_PID": str(os.getpid())} | dict(os.environ))
    os.waitpid(pid, 0)
"""
ALONE = [0, 1, 0]
FIRST_OF_TWO = [0, 2, 0]
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def rank_in_task(variables, line="exec {}", kind="plain", shell_options="-c", title="slurmstepd"):
    """Return the rank, world size and local rank that labrig finds if a task's shell runs it by `line`."""
    probe = shlex.join([sys.executable, str(write("tell_rank.py", TELL_RANK))])
    task = ["bash", "--norc", shell_options, line.format(probe)]
    starter = [sys.executable, write("start_task.py", START_TASK), kind, *task, title]
    environment = os.environ | variables
    subprocess.run(starter, env=environment, stdin=subprocess.DEVNULL, start_new_session=True, timeout=60)
    return json.loads(Path("rank.json").read_text())


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "inherited",
    [{}, {"SLURM_PTY_PORT": "4000", "RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}],
    ids=["nothing", "shell and rank"],
)
def test_the_tasks_of_an_srun_form_one_group_whatever_they_inherit(inherited):
    if inherited:
        inherited = inherited | {"MASTER_PORT": str(free_port())}
    tasks = [([LABRIG, "train", "points.yaml"], slurm_task(rank) | inherited) for rank in (0, 1)]
    statuses, messages = side_by_side(tasks)
    assert statuses == [0, 0], messages
    assert list(RUN.parent.iterdir()) == [RUN] and process_count("points") == 2


def test_tasks_with_different_experiments_are_told_how_to_stay_apart(monkeypatch):
    tasks = [([LABRIG, "train", "points.yaml", f"seed={rank}"], slurm_task(rank)) for rank in (0, 1)]
    statuses, messages = side_by_side(tasks)
    assert all(statuses) and "differ (seed: 0 → 1)" in messages and "LABRIG_IGNORE_SLURM=1" in messages
    for name, value in (slurm_task(1) | {"LABRIG_IGNORE_SLURM": "1"}).items():
        monkeypatch.setenv(name, value)
    assert train("train.epochs=1").status == "finished"


def test_a_batch_script_and_a_single_task_are_no_group():
    assert slurm_variables(slurm_task(0))["WORLD_SIZE"] == "2"
    assert not slurm_variables({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})
    assert not slurm_variables(slurm_task(0, tasks=1))


NUMBER = st.from_regex(r"[0-9]{1,3}", fullmatch=True)
RANGES = st.lists(st.lists(NUMBER, min_size=1, max_size=2), min_size=1, max_size=3)
HOST = st.lists(
    st.tuples(st.from_regex(r"[a-z][a-z0-9.-]{0,4}", fullmatch=True), st.none() | RANGES),
    min_size=1,
    max_size=2,
)


@given(st.lists(HOST, min_size=1, max_size=3))
def test_the_first_host_of_any_list_is_found(hosts):
    def written(name, ranges):
        return f"{name}[{','.join(map('-'.join, ranges))}]" if ranges else name

    listed = ",".join("".join(written(*part) for part in host) for host in hosts)
    assert first_host(listed) == "".join(name + (ranges[0][0] if ranges else "") for name, ranges in hosts[0])


@pytest.mark.parametrize(
    ("kind", "shell_options", "line", "expected"),
    [
        ("pty", "-ic", "{}; true", ALONE),
        ("pty", "-ic", "setsid {} </dev/null & until [ -e rank.json ]; do sleep 0.05; done", ALONE),
        ("pty", "-ic", "SLURM_TASK_PID=99999999 {}; true", ALONE),
        ("pty", "-c", "bash --norc -ic '{}; true'; true", ALONE),
        ("pty", "-c", "exec {}", FIRST_OF_TWO),
        ("pty", "-c", "timeout 60 {}; true", FIRST_OF_TWO),
        ("plain", "-c", "{}; true", FIRST_OF_TWO),
    ],
    ids=["typed", "detached", "in container", "in inner shell", "the task", "in script", "srun in shell"],
)
def test_with_a_pty_port_only_a_typed_command_runs_alone(kind, shell_options, line, expected):
    assert rank_in_task(slurm_task(0, PTY_PORT=4000), line, kind, shell_options) == expected


def test_a_first_task_that_may_have_been_typed_stops_soon_if_no_other_comes(monkeypatch):
    monkeypatch.setattr(rendezvous, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr(os, "environ", os.environ | slurm_task(0, PTY_PORT=4000))
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    with pytest.raises(InputError, match="set LABRIG_IGNORE_SLURM=1"):
        train()
    assert not RUN.exists()


def test_a_long_wait_for_other_processes_names_the_variable_that_asks_for_them():
    add_parts("""
        from experiment.distributed import rendezvous

        rendezvous.PATIENCE_SECONDS = 0.1
        if os.environ["RANK"] == "1":
            connect = rendezvous.open_shared_store
            rendezvous.open_shared_store = lambda *arguments: time.sleep(1) or connect(*arguments)
    """)
    assert "If no launcher has started them, unset WORLD_SIZE" in together(2, job("late", "train.steps=1"))


def test_a_batch_script_that_was_submitted_from_a_step_runs_alone():
    assert slurm_variables(slurm_task(0, NODEID=0, STEP_TASKS_PER_NODE=2, GTIDS="0,1"))
    assert not slurm_variables(slurm_task(0, NODEID=0, STEP_TASKS_PER_NODE=2, GTIDS=0))
    one_on_each_machine = slurm_task(0, JOB_ID=7, NODEID=0, STEP_TASKS_PER_NODE="1(x2)", GTIDS=0)
    assert rank_in_task(one_on_each_machine, title="slurmstepd: [7.batch]") == ALONE
    assert rank_in_task(one_on_each_machine, title="slurmstepd: [7.0]") == FIRST_OF_TWO


@pytest.mark.parametrize(
    "inherited",
    [
        {"LOCAL_RANK": "0"},
        MEETING | {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"},
        MEETING | {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "earlier"},
    ],
)
def test_a_rank_that_was_exported_before_srun_gives_way_to_slurms(inherited):
    assert rank_in_task(slurm_task(1) | inherited) == [1, 2, 1]


def test_a_launcher_inside_a_task_gives_the_ranks():
    line = "RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 {}; true"
    assert rank_in_task(slurm_task(1) | MEETING, line) == FIRST_OF_TWO


@pytest.mark.parametrize(
    ("inherited_size", "exported"),
    [
        ("1", "LOCAL_RANK=1"),
        ("2", "LOCAL_RANK=1"),
        ("1", "MASTER_PORT=2"),
        ("1", "RANK=1"),
        ("1", "WORLD_SIZE=2"),
        ("2", "RANK=1"),
    ],
)
def test_a_script_that_sets_only_some_variables_leaves_the_rest_to_slurm(inherited_size, exported):
    inherited = MEETING | {"RANK": "0", "WORLD_SIZE": inherited_size, "LOCAL_RANK": "0"}
    assert rank_in_task(slurm_task(1) | inherited, exported + " {}; true") == [1, 2, 1]


@pytest.mark.parametrize(
    ("exported", "expected"), [("WORLD_SIZE=4", [0, 4, 0]), ("TORCHELASTIC_RUN_ID=inner", FIRST_OF_TWO)]
)
def test_a_launchers_first_process_keeps_a_rank_that_the_task_inherited_too(exported, expected):
    inherited = MEETING | {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    assert rank_in_task(slurm_task(1) | inherited, exported + " {}; true") == expected


def test_a_world_size_of_1_that_is_set_inside_a_task_is_refused(monkeypatch):
    # /proc shows the variables that this process started with, so these count as set inside the task.
    task = slurm_task(1, TASK_PID=os.getpid())
    set_variables(monkeypatch, task | MEETING | {"RANK": "0", "WORLD_SIZE": "1"})
    with pytest.raises(InputError, match=r"srun started 2 tasks, but WORLD_SIZE is 1.*LABRIG_IGNORE_SLURM=1"):
        train()


def test_an_inherited_world_size_that_contradicts_srun_is_refused(monkeypatch):
    set_variables(monkeypatch, slurm_task(0, tasks=4) | MEETING | {"RANK": "0", "WORLD_SIZE": "2"})
    with pytest.raises(InputError, match=r"srun started 4 tasks, but WORLD_SIZE is 2.*LABRIG_IGNORE_SLURM=1"):
        train()


def test_a_child_of_a_process_in_a_group_joins_only_a_group_of_its_own(monkeypatch):
    set_variables(monkeypatch, slurm_task(1) | MEETING | {"RANK": "1", "WORLD_SIZE": "2"})
    with reserving_rank():
        assert (*current_rank(), local_rank()) == (1, 2, 1)
        assert rank_in_task({}) == ALONE
        assert rank_in_task(slurm_task(2, tasks=3, STEP_ID=1)) == [2, 3, 2]
    assert rank_in_task({}) == [1, 2, 1]


def test_a_command_that_a_hook_starts_runs_alone():
    add_parts(f"""
        import subprocess

        class TrainAnother:
            def after_step(self, trainer):
                if trainer.process_index == 0:
                    words = ["train", "points.yaml", "name=child", "train.steps=1"]
                    subprocess.run([{LABRIG!r}, *words], check=True, timeout=150)
    """)
    together(2, job("parent", "hooks=[TrainAnother]", "train.steps=1"))
    assert (process_count("parent"), process_count("child")) == (2, 1)


def test_the_process_of_a_rehearsal_or_a_finder_runs_alone_in_a_slurm_task(monkeypatch):
    set_variables(monkeypatch, slurm_task(1))
    assert is_launched()
    assert call_in_new_process(is_launched) is False


def test_an_inherited_torchrun_of_one_process_gives_way_in_a_container_that_hides_the_task(monkeypatch):
    inherited = MEETING | {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "pod"}
    set_variables(monkeypatch, slurm_task(1, TASK_PID=99999999) | inherited)
    assert (*current_rank(), local_rank()) == (1, 2, 1)
