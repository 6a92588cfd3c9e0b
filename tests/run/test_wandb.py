"""The real wandb library, offline."""

import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.support import RUN, add_parts, command, rows, write


def recorded():
    """The file is a LevelDB log: blocks of 32 KiB, where each piece of a record has a 7-byte header."""
    (file,) = RUN.glob("wandb/offline-run-*/*.wandb")
    content, place, record = file.read_bytes(), 7, b""
    while place < len(content):
        if (left := -place % 2**15) < 7:
            place += left
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


@pytest.mark.parametrize(
    ("failing_rank", "processes", "status"),
    [(None, 1, 0), (0, 1, 1), (1, 2, 1)],
    ids=["sound", "own", "other"],
)
def test_wandb_gets_the_last_row_and_how_the_run_ended(project, monkeypatch, failing_rank, processes, status):
    add_parts(f"""
        class Crash:
            def after_step(self, trainer):
                if trainer.step == 25 and int(os.environ.get("RANK", 0)) == {failing_rank}:
                    raise ValueError("boom")
    """)
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    places = {f"WANDB_{kind}_DIR": str(project / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (quiet | places).items():
        monkeypatch.setenv(name, value)
    command("train", "points.yaml", "-w", "hooks=[Crash]", "-g", processes, status=status)
    records, last = list(recorded()), rows(RUN, "dev")[-1]
    assert [one.exit.exit_code for one in records if one.HasField("exit")] == [status]
    history = [one.history.item for one in records if one.HasField("history")]
    sent = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history[-1]}
    assert (sent["_step"], sent["dev/accuracy"]) == (last["step"], last["accuracy"])


def test_wandbs_own_variables_are_obeyed_and_a_run_that_the_script_has_open_is_left_alone(
    project, monkeypatch
):
    variables = {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "PROJECT": "ours",
        "RUN_GROUP": "g",
        "NAME": "n",
    }
    for name, value in (
        variables | {f"{kind}_DIR": str(project / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    script = """
        import labrig, wandb

        mine = wandb.init()
        labrig.load("points.yaml", ["logger.wandb=true", "train.steps=2"]).train()
        assert wandb.run is mine and mine.step == 0 and "train" not in mine.config
        mine.log({"after": 1})
        mine.finish()
    """
    command(program=[str(write("script.py", script))])
    run = next(record.run for record in recorded() if record.HasField("run"))
    assert (run.project, run.run_group, run.display_name) == ("ours", "g", "n")
