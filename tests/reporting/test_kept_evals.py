"""Comparing the scores that `labrig eval` kept, and finding runs by their code and parent."""

import json
import statistics
from pathlib import Path

import pytest

from labrig import cli
from tests.support import add_parts, train, write

RUNS = [Path(f"workspace/points/version_{number}") for number in range(3)]
LABELLED = """
    class Labelled(Points):
        def __init__(self, file: Path):
            self.y = torch.tensor(np.loadtxt(file)).long()
            self.x = torch.linspace(-1, 1, 2 * len(self.y)).reshape(-1, 2)
"""
DEV = "validation.data_loaders.dev.dataset"


def read(file):
    return json.loads(file.read_text())


def run(*overrides):
    return train("train.steps=2", f"{DEV}={{class: Labelled, file: labels.txt}}", *overrides)


@pytest.fixture
def output(project, capfd):
    add_parts(LABELLED)
    write("labels.txt", "0 0 0 0 1 1 1 1")

    def output(*words):
        capfd.readouterr()
        assert cli.run([str(word) for word in words], None) == 0
        return capfd.readouterr()

    return output


@pytest.fixture
def compare(output):
    return lambda *words: json.loads(output("compare", "workspace", *words, "--json").out)


def test_scores_on_corrected_labels_are_ranked_filtered_and_averaged(output, compare):
    run("seed=0")
    run("seed=1")
    output("eval", RUNS[0])
    assert "notes" not in compare()
    write("labels.txt", "1 1 1 0 1 0 0")
    run("seed=2")
    output("eval", RUNS[2])
    partly = compare("--evals")
    assert len({one["ranking"] for one in partly["runs"]}) == 3 and not partly["over_seeds"]
    assert "`labrig eval` has not scored points/version_1 since training." in partly["notes"]

    output("eval", *RUNS)
    best = read(RUNS[0] / "run.json")["best"]
    name = best["metric"]
    scores = [json.loads(output("eval", one, "--json").out)["dev"][name.removeprefix("dev/")] for one in RUNS]
    evals = compare("--evals")
    assert [one["scores"][name] for one in evals["runs"]] == sorted(scores, reverse=best["mode"] == "max")
    (group,) = evals["over_seeds"]
    assert (group["seeds"], group["mean"][name], "notes" in evals) == (3, statistics.mean(scores), False)
    condition = f"{name}={scores[0]:.4f}"
    assert RUNS[0].as_posix() in [one["run"] for one in compare("--evals", condition)["runs"]]
    for words in ([], ["seed=9"]):
        assert "other scores for points/version_0, points/version_1;" in "".join(
            output("compare", "workspace", *words)
        )
    output("compare", "workspace", "--evals", "--html", "page.html")
    assert f"{name} is " in Path("page.html").read_text()


@pytest.mark.parametrize("words", [["--resume", "best"], ["train.ema=null"], ["--code", "current"]])
def test_evals_that_were_made_differently_are_not_averaged(output, compare, words):
    for seed in (0, 1):
        run(f"seed={seed}", "train.ema=0.9")
    add_parts("EDITED = True")
    output("eval", *RUNS[:2])
    assert compare("--evals")["over_seeds"]
    output("eval", RUNS[1], *words)
    assert not compare("--evals")["over_seeds"]


def test_an_outdated_or_damaged_eval_is_left_out(output, compare):
    run()
    output("eval", RUNS[0])
    assert compare("--evals")["runs"][0]["scores"]
    file = RUNS[0] / "evals/0.json"
    write(file, json.dumps(read(file) | {"date": "2020-01-01T00:00:00+00:00", "step": 1}))
    assert not compare("--evals")["runs"][0]["scores"]
    write(file, "[]")
    assert "0.json cannot be read" in output("compare", "workspace", "--evals").err


def test_code_and_parent_are_those_of_the_runs_record(output, compare):
    run()
    run("seed=1")
    add_parts("EDITED = True")
    run(f"train.checkpoint.weights={RUNS[0]}")
    note = f"the code in parts.py differs between ({RUNS[0]}, {RUNS[1]}) and {RUNS[2]}"
    assert note in output("eval", *RUNS).out
    made_from = read(RUNS[2] / "run.json")["made_from"]
    code, parent = made_from["code"]["digest"], made_from["parent"]["sha256"]
    assert read(RUNS[2] / "evals/0.json")["made_from"]["parent"] == made_from["parent"]
    table = output("compare", "workspace", "--show", "parent,code").out.partition("\n\n")[0]
    assert table.count(code[:7]) == table.count(parent[:7]) == 1
    for condition in (f"code={code[:7]}", f"parent={parent[:7]}"):
        (found,) = compare(condition, "--show", "code")["runs"]
        assert (found["run"], found["code"]) == (RUNS[2].as_posix(), code)
