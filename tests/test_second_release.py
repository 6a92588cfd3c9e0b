"""What the second release stored goes on as it did there. stored/make_layout_2.py made the files."""

import json
import shutil
from pathlib import Path

import pytest

import labrig
from tests.distributed.support import together
from tests.stored.support import STORED, assert_as_released, nearly
from tests.support import AUTO, checkpoint, command, resumed_at, rows, train

EXPECTED = json.loads((STORED / "layout_2/expected.json").read_text())
STOP_STEP = 7


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "layout_2", tmp_path / "project"))


def run(name):
    return Path("workspace", name, "version_0")


def stopped_checkpoint(name):
    (path,) = run(name).glob("model/model_epoch_*")
    return checkpoint(path)


def assert_runs_as_released(name):
    for folder, outcome in EXPECTED[name]["runs"].items():
        assert_as_released(folder, outcome["weights"], outcome["rows"])


def test_the_stored_checkpoints_hold_what_the_first_release_did_not_store():
    state = stopped_checkpoint("intricate")
    assert "layout" not in state
    assert [list(state[key]) for key in ("buffers", "left_out", "average")] == [
        ["scale"],
        ["table"],
        ["offset"],
    ]
    assert state["modes"]["training"] == {"dropout": False} and state["modes"]["requires_grad"]["thawed.bias"]
    assert list(state["optimizers"]) == ["", "head"]
    assert state["optimizers"][""]["added"] == [None, {"lr": 0.02}]
    assert state["optimizers"][""]["plateau"]["scores"] == [0.8, 0.7, 0.6]
    assert list(state["stream"]) == ["labrig.sampler"]
    assert stopped_checkpoint("in_worker")["stream"]["labrig.stream"]["state"] == [{"at": 8, "passes": 1}]
    assert stopped_checkpoint("split_by_worker")["stream"]["labrig.split_stream"]["split"] == (2, 1, False)
    assert stopped_checkpoint("split_by_rank")["stream"]["labrig.split_stream"]["split"] == (1, 2, True)
    loaders = stopped_checkpoint("several_loaders")["stream"]["labrig.loaders"]
    assert {name: list(loader["state"]) for name, loader in loaders.items()} == {
        "sampled": ["labrig.sampler"],
        "stream": ["labrig.stream"],
        "split": ["labrig.split_stream"],
    }


@pytest.mark.parametrize("name", ["intricate", "in_worker", "split_by_worker", "several_loaders"])
def test_a_stopped_run_goes_on_as_it_did_in_its_release(name):
    train(AUTO, file=run(name))
    assert resumed_at(run(name)) == [STOP_STEP]
    assert_runs_as_released(name)


def test_a_stream_that_was_split_by_rank_stays_so_without_being_declared():
    together(2, {"file": str(run("split_by_rank")), "overrides": [AUTO]})
    assert resumed_at(run("split_by_rank")) == [STOP_STEP]
    assert_runs_as_released("split_by_rank")


def test_a_checkpoint_that_left_out_weights_and_kept_buffers_gives_its_score():
    scores = labrig.load(run("intricate"), ["evaluation.resume=best"]).evaluate().scores
    best_row = rows(run("intricate"), "dev")[0]
    assert scores["dev"] == nearly({"accuracy": best_row["accuracy"], "loss": best_row["loss"]})


@pytest.mark.parametrize("name", ["search", "sweep"])
def test_a_half_finished_search_or_sweep_goes_on_in_its_folders(name):
    runs_before = set(Path("workspace").rglob("version_*"))
    command(*EXPECTED[name]["words"])
    assert set(Path("workspace").rglob("version_*")) == runs_before
    assert [resumed_at(folder) for folder in EXPECTED[name]["runs"]] == [[], [STOP_STEP]]
    assert_runs_as_released(name)
