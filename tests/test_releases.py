"""What users stored with the first release opens whole, and the names that it documented still work.

stored/make_format_*.py say where the files and the expected results come from. test_second_release.py has
what only the second release stored.
"""

import importlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import labrig
from tests.distributed.support import needs_sharding, together
from tests.forked import run_script
from tests.stored.support import assert_as_released, nearly
from tests.support import ROOT, add_parts, checkpoint, command, resumed_at, rows, train, write

STORED = ROOT / "tests/stored/format_1"
RUNS, REGIONS, NAMES = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("runs", "regions", "names")
)


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def run(name):
    return Path("workspace", name, "version_0")


def stored_checkpoint(name):
    return run(name) / "model" / RUNS[name]["checkpoint"]


def test_the_stored_checkpoints_hold_what_is_hard_to_resume():
    state = checkpoint(stored_checkpoint("stopped"))
    assert "validate" in state["progress"]["owed"] and state["progress"]["next_sample"] > 0
    assert rows(run("stopped"), "train")[-1]["step"] < state["progress"]["step"]
    assert "body.1.running_mean" in state["trained_model"]
    assert state["components"].keys() >= {"ModelSaver", "EarlyStopping", "ReduceOnPlateau", "Scripted"}
    assert "numpy.ndarray" in state["components"]["Totals"]["totals"]
    assert len(checkpoint(stored_checkpoint("two_processes"))["other_processes"]) == 1
    assert checkpoint(stored_checkpoint("stream"))["stream"]
    assert list(checkpoint(stored_checkpoint("two_optimizers"))["optimizers"]) == ["body", "head"]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_goes_on_as_it_did_in_its_release(name):
    expected, step = RUNS[name], checkpoint(stored_checkpoint(name))["progress"]["step"]
    command("train", run(name), "--resume", "auto", *expected["words"])
    assert resumed_at(run(name)) == [step]
    assert_as_released(run(name), expected["weights"], expected["rows"])
    assert checkpoint(run(name) / "model/best")["progress"]["step"] == expected["best_step"]


def test_a_stored_checkpoint_goes_on_without_its_run_folder():
    shutil.copy(stored_checkpoint("two_optimizers"), "alone")
    expected, earlier = RUNS["two_optimizers"], len(rows(run("two_optimizers")))
    shutil.rmtree("workspace")
    result = train("train.checkpoint.resume=alone", file="two_optimizers.yaml")
    assert_as_released(result.folder, expected["weights"], expected["rows"][earlier:])


@needs_sharding
def test_a_stored_sharded_run_goes_on_as_it_did():
    shutil.copytree(STORED.with_name("format_2"), ".", dirs_exist_ok=True)
    together(2, {"file": str(run("sharded")), "overrides": ["train.checkpoint.resume=auto"]})
    assert resumed_at(run("sharded")) == [13]
    expected = map(json.loads, Path("resumed_metrics.jsonl").read_text().splitlines())
    assert rows(run("sharded")) == list(map(nearly, expected))


def test_a_stored_finished_run_is_left_as_it_is():
    def contents():
        return {file: file.read_bytes() for file in Path("workspace").rglob("[!.]*") if file.is_file()}

    before = contents()
    result = train("train.checkpoint.resume=auto", file="finished.yaml")
    assert (result.status, result.step, contents()) == ("finished", 20, before)


@pytest.mark.parametrize("name", RUNS)
def test_eval_gives_a_stored_run_the_scores_that_its_release_did(name):
    scores = json.loads(command("eval", run(name), "--resume", stored_checkpoint(name), "--json").stdout)
    assert scores == {loader: nearly(one) for loader, one in RUNS[name]["eval"].items()}


def test_report_and_compare_show_stored_runs():
    facts = {name: json.loads((run(name) / "run.json").read_text()) for name in RUNS}
    told = json.loads(command("compare", "workspace", "--json").stdout)["runs"]
    shown = {Path(one["run"]).parent.name: one for one in told}
    assert {name: (one["status"], one["step"]) for name, one in shown.items()} == {
        name: (one["status"], one["step"]) for name, one in facts.items()
    }
    assert shown["stopped"]["settings"]["train.accumulate"] == 2
    for name in ("finished", "stopped"):
        last, best_step = rows(run(name), "dev")[-1]["likelihood"], facts[name]["best"]["step"]
        assert shown[name]["scores"]["dev/likelihood"] == last
        command("report", run(name))
        page = (run(name) / "report.html").read_text()
        for words in (f">{name}<", f"best, at step {best_step}", f"{last:.4f}", "<polyline"):
            assert words in page


@pytest.mark.parametrize("model", ["checkpoint", "model.onnx", "model.safetensors"])
def test_a_stored_detector_finds_the_regions_that_it_found_in_its_release(model):
    command("predict", f"detector/{model}", "detector/page.png")
    found, expected = (
        np.loadtxt("demo_results/res_page.txt", delimiter=",", ndmin=2),
        np.array(REGIONS[model]),
    )
    assert found.shape == expected.shape and len(found) > 0
    assert found[:, :-1] == pytest.approx(expected[:, :-1], abs=1)
    assert found[:, -1] == pytest.approx(expected[:, -1], abs=5e-3)


def lacking(owner, names):
    return [name for name in names if not hasattr(owner, name)]


def test_the_documented_python_names_still_exist():
    add_parts(f"""
        class Reader:
            def after_step(self, trainer):
                trainer.stop("lacks " + str([one for one in {NAMES["Trainer"]} if not hasattr(trainer, one)]))
    """)
    experiment = labrig.load("finished.yaml", ["hooks=[Reader]"])
    result = experiment.train()
    assert result.stopped_by == "lacks []"
    assert isinstance(result, labrig.Result) and lacking(result, NAMES["Result"]) == []
    assert lacking(experiment, NAMES["LoadedExperiment"]) == []
    assert lacking(labrig.AverageMeter(), NAMES["AverageMeter"]) == []
    assert set(NAMES["labrig"]) <= set(labrig.__all__) and lacking(labrig, NAMES["labrig"]) == []
    for module, _, name in (path.rpartition(".") for path in NAMES["db_classes"]):
        assert isinstance(getattr(importlib.import_module(module), name), type)
    assert labrig.load(write("db.yaml", f"import: [finished.yaml]\npackage: {NAMES['db_packages']}")).config


@pytest.mark.parametrize("name", NAMES["flags"])
def test_the_released_flags_are_still_accepted(name):
    # The first unknown flag is the one that is told, and nothing is run. Hidden flags are in no help text.
    flags = NAMES["flags"][name]
    operands = {"score": ["a", "b"], "new": ["a"], "report": ["a"], "compare": ["a"]}.get(name, [])
    for rival in ("--json", "--csv") if "--csv" in flags else (None,):
        words = [word for flag in flags if flag != rival for word in flag.split()]
        assert "unknown argument --last" in command(name, *operands, *words, "--last", status=2).stderr


LIST_EACH = """
    import contextlib, runpy, sys

    for role in sys.argv[1:]:
        sys.argv = ["labrig", "list", role]
        with contextlib.suppress(SystemExit):
            runpy.run_module("labrig", run_name="__main__")
"""


def test_the_released_components_still_take_their_arguments():
    done = run_script([str(write("list_each.py", LIST_EACH)), *NAMES["components"]], dict(os.environ), 120)
    listed = {
        (role, name): re.findall(r"^ {4}(\w+):", details, re.MULTILINE)
        for name, role, details in re.findall(r"^(\w+) \((\w+)\)\n((?: .*\n|\n)*)", done.stdout, re.MULTILINE)
    }
    for role, components in NAMES["components"].items():
        for name, arguments in components.items():
            assert (role, name) in listed, done.stderr
            assert set(arguments) <= set(listed[role, name]), name
            if role == "augmenter":  # files give these their arguments by position
                assert listed[role, name][: len(arguments)] == arguments
