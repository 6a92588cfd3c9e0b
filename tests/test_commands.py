import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import labrig
from tests.support import ROOT, RUN, add_parts, checkpoint, command, rows, same, saved, train, weights, write

TRAIN_PY, EVAL_PY = ((sys.executable, str(ROOT / name)) for name in ("train.py", "eval.py"))


def test_train_py_leaves_a_full_run_folder_and_eval_py_agrees_with_it(project):
    trained = command("points.yaml", "--num_workers", "2", program=TRAIN_PY)

    periodic = [f"model_epoch_{(step - 1) // 20}_minibatch_{step}" for step in range(10, 70, 10)]
    assert saved(RUN) == ["best", "final", *periodic]
    assert (RUN / "code/parts.py").read_text() == Path("parts.py").read_text()
    assert "dev: accuracy" in (RUN / "output.log").read_text()
    facts = json.loads((RUN / "run.json").read_text())
    assert (facts["status"], facts["seed"], facts["threads"], facts["step"]) == ("finished", 0, 1, 60)
    assert facts.keys() >= {"command", "versions", "git_commit", "hardware"}
    assert checkpoint(RUN / "model/final")["format"] == 1
    dev = rows(RUN, "dev")
    assert [(row["step"], row["epoch"], row["count"]) for row in dev] == [
        (20, 0, 101),
        (40, 1, 101),
        (60, 2, 101),
    ]
    assert dev[-1]["accuracy"] > 0.9
    curves = EventAccumulator(str(RUN / "summaries")).Reload()
    assert [one.value for one in curves.Scalars("dev/accuracy")] == pytest.approx(
        [r["accuracy"] for r in dev]
    )

    scored = command("points.yaml", "--json", program=EVAL_PY)
    assert json.loads(scored.stdout) == {"dev": {"accuracy": dev[-1]["accuracy"], "count": 101}}
    suggested = shlex.split(trained.stdout.partition("Next, try:")[2])
    assert f"{dev[-1]['accuracy']:.4f}" in command(program=suggested).stdout


def test_the_example_in_the_design_runs_as_written(project, shared):
    write("example.yaml", re.search(r"```yaml\n(.*?)```", (shared / "design.md").read_text(), re.DOTALL)[1])
    assert train(file="example.yaml").scores["dev"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train pionts.yaml", "did you mean points.yaml"),
        ("train points.yaml train.epohcs=2", "did you mean `epochs`"),
        ("train points.yaml --resume last", "`--resume auto` goes on"),
        ("eval points.yaml --weights best", "did you mean --resume?"),
        ("train points.yaml --gradient_clip_val 1", "did you mean train.clip_norm=…?"),
        ("train points.yaml --seed 0,1", "`labrig sweep FILE seed=0,1`"),
        ("train points.yaml --resume gone", "there is no checkpoint"),
        ("train points.yaml --epoch 3", "did you mean --epochs"),
        ("train receipts", "datasets/receipts/train/img"),
        ("eval points.yaml", "there is no checkpoint to score"),
        ("trian", "did you mean `train`"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(project, words, cause):
    done = command(*words.split(), status=2)
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("workspace").exists()
    assert not Path("results").exists()


def test_flags_are_overrides_and_win_over_them(project):
    schedule = "train.scheduler.learning_rate={class: DecayLearningRate, lr: 0.5, epochs: 100}"
    flags = "--cfg points.yaml train.epochs=9 --epochs 4 --lr=4e-4 -b 16 --seed 3 -n 12e3 --save_root my_runs"
    config = yaml.safe_load(
        command("train", schedule, *flags.split(), "--cudnn", "--print-config-only").stdout
    )
    assert config["train"]["scheduler"]["learning_rate"] == {
        "class": "DecayLearningRate",
        "lr": 4e-4,
        "epochs": 4,
    }
    assert config["train"]["scheduler"]["optimizer_args"] == {"lr": 4e-4, "momentum": 0.9}
    assert (config["train"]["epochs"], config["train"]["data_loader"]["batch_size"]) == (4, 16)
    assert (config["seed"], config["name"], config["cudnn_benchmark"]) == (3, "12e3", True)
    assert config["logger"]["log_dir"] == str(project / "my_runs")
    assert not Path("my_runs").exists()


def test_the_saved_config_gives_the_same_weights_from_another_folder(project, tmp_path, monkeypatch):
    first = train("points.class=NoisyPoints", "points.size=64", "seed=5")
    monkeypatch.chdir(tmp_path)
    command("train", first.folder / "config.yaml")
    assert same(weights(first.folder), weights(tmp_path / RUN))
    assert (first.folder / "config.yaml").read_text() == (tmp_path / RUN / "config.yaml").read_text()


def test_the_command_works_among_the_users_own_data_and_experiment(project):
    Path("parts.py").rename("data.py")
    write("experiment.py", "raise SystemExit('not ours')")
    write("structure/__init__.py", "raise SystemExit('not ours')")
    write("points.yaml", Path("points.yaml").read_text().replace("parts.py", "data.py"))
    command("train", "points.yaml", "train.data_loader={num_workers: 1, start_method: spawn}")
    assert rows(RUN, "dev")[-1]["accuracy"] > 0.9


def test_import_says_what_shadows_it_but_a_plain_data_folder_is_fine(project):
    write("data/images.txt", "")
    write("script.py", "import labrig")
    command("script.py", program=[sys.executable])
    write("data.py", "")
    message = command("script.py", program=[sys.executable], status=1).stderr
    assert "data.py hides labrig's own package `data`" in message
    assert "`labrig` command" in message


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_a_failure_in_users_code_keeps_its_traceback_and_gains_its_place(project, method):
    add_parts(f"class Net(Net):\n    def {method}(self, *args, **kwargs): 1 / 0")
    message = command("train", "points.yaml", status=1).stderr
    assert "Traceback" in message
    assert "ZeroDivisionError" in message
    assert "points.yaml:7:20: structure.builder.model (Net)" in message


def test_eval_builds_no_training_data(project):
    trained = train()
    add_parts("class Gone(Points):\n    def __init__(self): raise SystemExit('built')")
    scores = json.loads(command("eval", "points.yaml", "points.class=Gone", "--json").stdout)
    assert scores == trained.scores
    assert json.loads(Path("results/scores.json").read_text())["checkpoint"] == str(trained.checkpoint)


def test_the_check_of_data_counts_one_sample_in_the_singular(project):
    report = command(
        "check", "points.yaml", "--data", "points.size=1", "train.data_loader.batch_size=1"
    ).stdout
    assert "  1 sample, all loaded" in report


def test_help_does_not_import_torch():
    imported = command("-X", "importtime", "-m", "labrig", "train", "--help", program=[sys.executable]).stderr
    assert "labrig.flags" in imported
    assert not re.search(r"\b(torch|numpy|pydantic)\b", imported)


def test_new_writes_an_experiment_that_learns_and_never_overwrites(project):
    command("new", "mine")
    assert train(file="mine/experiment.yaml").scores["dev"]["accuracy"] > 0.95
    assert "overwrite" in command("new", "mine", status=2).stderr


def test_list_shows_roles_arguments_and_the_users_classes(project):
    assert re.search(r"measurer\n.*Accuracy", command("list", "-c", "points.yaml").stdout)
    assert "RandomCropData (process)" in command("list", "process").stdout
    described = command("list", "DataLoader").stdout
    assert "batch_size: a whole number (above 0); default 1\n        The number of samples" in described
    assert "did you mean `DataLoader`" in command("list", "DataLoder", status=2).stderr


def test_the_python_api_trains_and_evaluates(project):
    experiment = labrig.load("points.yaml", {"train.epochs": 1, "structure.builder.model": {"width": 4}})
    assert experiment.config["structure"]["builder"]["model"] == {"class": "Net", "width": 4}
    first, second = experiment.train(), experiment.train()
    assert (first.folder.name, second.folder.name) == ("version_0", "version_1")
    assert first.history == second.history == rows(RUN)
    assert same(first.model.state_dict(), weights(RUN))
    assert experiment.evaluate().scores == first.scores
    with pytest.raises(labrig.InputError, match="did you mean `dev`"):
        experiment.evaluate(data="deb")
