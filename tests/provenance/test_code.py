"""A run is scored, opened and repeated with the code that it was trained with."""

import getpass
import hashlib
import json
import linecache
import pickle
import platform
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import pytest
import torch

import labrig
from experiment.config import ExperimentConfig
from experiment.provenance.record import MadeFrom, records_of
from experiment.tuning.changes import ChangeFinder
from tests.support import AUTO, assert_same_run, checkpoint, command, log, same, saved, weights, write

RUN = Path("workspace/e/version_0")
PARTS = """
    import importlib
    from pathlib import Path

    import torch
    import yaml
    from layers.scale import scale

    class Data:
        def __init__(self, file: str = "rows.txt"):
            self.file = file
        def __len__(self):
            return 8
        def __getitem__(self, index):
            value = float(Path(self.file).read_text()) * index
            return torch.tensor([value]), torch.tensor([1.0])

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
        def forward(self, inputs):
            import late
            factor = importlib.import_module("by_name").FACTOR
            return scale(super().forward(inputs)) * factor + late.SHIFT
"""
EXPERIMENT = """
    package: [./model.py]
    structure: {builder: {model: Net, loss: MSELoss}}
    train:
      data_loader: {dataset: Data, batch_size: 4}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 0.01}}
      epochs: 2
    validation: {data_loaders: {dev: {dataset: Data, batch_size: 8}}, interval: 1 epoch}
"""
EDITS = {
    "model.py": ("* factor", "* factor * 3"),
    "late.py": ("0.5", "9.5"),
    "by_name.py": ("1", "3"),
    "layers/scale.py": ("* BASE", "* BASE * 3"),
    "layers/base.py": ("2", "7"),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    write(folder / "model.py", PARTS)
    write(folder / "late.py", "SHIFT = 0.5")
    write(folder / "by_name.py", "FACTOR = 1")
    write(folder / "layers/scale.py", "from .base import BASE\ndef scale(x): return x * BASE")
    write(folder / "layers/base.py", "BASE = 2")
    write(folder / "unused.py", "")
    write(folder / "rows.txt", "0.25")
    write(folder / "e.yaml", EXPERIMENT)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name in list(sys.modules):
        if name.partition(".")[0] in ("model", "late", "by_name", "layers", "extra"):
            del sys.modules[name]


def edit(name, old=None, new=None):
    old, new = (old, new) if old else EDITS[name]
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def train(*overrides, file="e.yaml", **options):
    return labrig.load(file, overrides, **options).train()


def score(source, *overrides, **options):
    return labrig.load(source, overrides, **options).evaluate().scores


def drop_record(run):
    """Make the run look like one from before `made_from`."""
    info = json.loads((run / "run.json").read_text())
    write(run / "run.json", json.dumps({k: v for k, v in info.items() if k not in ("made_from", "host")}))
    for file in (run / "model").iterdir():
        torch.save({key: value for key, value in checkpoint(file).items() if key != "made_from"}, file)


def test_the_record_has_the_code_the_libraries_the_host_and_the_user():
    train()
    info = json.loads((RUN / "run.json").read_text())
    record = info["made_from"]
    assert record["code"]["files"] == {
        name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in EDITS
    }
    assert record["libraries"] == {"torch": version("torch"), "PyYAML": version("pyyaml")}
    assert (info["host"], info["user"]) == (platform.node(), getpass.getuser())
    assert checkpoint(RUN / "model/final")["made_from"] == record


def test_a_damaged_or_missing_part_of_a_record_is_no_change():
    damaged = MadeFrom.read({"made_from": {"code": 3, "libraries": {"torch": "1"}, "later": 1}})
    assert damaged == MadeFrom(libraries={"torch": "1"})
    assert MadeFrom(libraries={"torch": "2"}, hub={"a": "b"}).changes_since(damaged) == ["torch: 1 → 2"]


@pytest.mark.parametrize("name", EDITS)
def test_a_run_is_scored_and_repeated_with_its_own_code(name):
    scores = train().scores
    edit(name)
    assert score(RUN) == score("e.yaml") == scores != score(RUN, code="current")
    repeat = train(file=RUN / "config.yaml").folder
    assert_same_run(RUN, repeat)
    assert records_of(repeat) == records_of(RUN)
    assert f"{name} has changed since" in log(repeat)


def test_two_versions_of_the_modules_work_side_by_side():
    inputs = torch.ones(1, 1)
    first = train("train.epochs=1").module(inputs)
    for name in EDITS:
        edit(name)
    second = train("train.epochs=1", "train.scheduler.optimizer_args.lr=0").module(inputs)
    edit("late.py", "9.5", "-4")
    old, new = labrig.load_model(RUN), labrig.load_model("workspace/e/version_1/model/final")
    assert old(inputs) == first != second == new(inputs)
    assert pickle.loads(pickle.dumps(old))(inputs) == first
    assert torch.allclose(labrig.load_model("workspace/e/version_1", code="current")(inputs), second - 13.5)


def test_the_commands_work_on_a_copied_run_whose_project_is_gone(project, tmp_path, monkeypatch):
    rows = write(tmp_path / "rows.txt", "0.25")
    edit("model.py", '"rows.txt"', repr(str(rows)))
    result = train()
    expected = result.module(torch.tensor([[0.25]])).item()
    shutil.copytree(RUN, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    assert json.loads(command("eval", "copy", "--json").stdout) == result.scores
    command("predict", "copy/model/best", "--data", "dev")
    assert f"{expected:.4f}"[:-1] in Path("predictions.jsonl").read_text().splitlines()[1]
    command("export", "copy", "-o", "model.safetensors")
    assert "there is no Python file" in command("eval", "copy", "--code", "current", status=2).stderr


def test_relative_paths_and_files_beside_the_code_are_the_runs_own(project, tmp_path, monkeypatch):
    write(
        "late.py", "from pathlib import Path\nSHIFT = float((Path(__file__).parent / 'rows.txt').read_text())"
    )
    scores = train().scores
    edit("model.py")
    monkeypatch.chdir(write(tmp_path / "elsewhere/rows.txt", "4").parent)
    assert score(project / RUN) == scores
    repeat = train(file=project / RUN).folder
    assert_same_run(project / RUN, repeat)
    assert score(repeat) == score(shutil.copytree(project / RUN, tmp_path / "backup" / RUN)) == scores
    assert score(project / RUN, "validation.data_loaders.dev.dataset.file=rows.txt") != scores
    assert Path.cwd() == tmp_path / "elsewhere"


def test_a_copied_project_has_its_own_data(project, tmp_path):
    scores = train().scores
    shutil.copytree(project, tmp_path / "copy")
    write("rows.txt", "4")
    edit(tmp_path / "copy/late.py", "0.5", "3")
    assert score(tmp_path / "copy" / RUN) == scores != score(RUN)


def test_a_module_named_by_a_dotted_path_is_saved(project, tmp_path):
    write(tmp_path / "lib/extra/losses.py", "import torch\nclass Loss(torch.nn.MSELoss): pass")
    sys.path.append(str(tmp_path / "lib"))
    scores = train("structure.builder.loss=extra.losses.Loss").scores
    shutil.rmtree(tmp_path / "lib")
    del sys.modules["extra"], sys.modules["extra.losses"]
    assert score(RUN) == scores


def test_a_pickle_finds_the_saved_classes_by_their_ordinary_names():
    write("layers/base.py", "BASE = 2\nclass Row: size = 8")
    Path("row.pickle").write_bytes(b"clayers.base\nRow\n.")
    edit("model.py", "return 8", "import pickle; return pickle.loads(Path('row.pickle').read_bytes()).size")
    scores = train().scores
    shutil.rmtree("layers")
    assert json.loads(command("eval", RUN, "--json").stdout) == scores


def test_a_resume_takes_todays_code_and_each_checkpoint_keeps_its_own():
    before = train().scores
    edit("late.py")
    after = train(AUTO, "train.epochs=3", file=RUN).scores
    assert after["dev"]["loss"] > before["dev"]["loss"]
    assert "late.py was edited" in log(RUN) and "`best` starts afresh" in log(RUN)
    assert saved(RUN) == ["best", "best_of_step_4", "final", "model_epoch_1_minibatch_4"]
    edit("by_name.py")
    assert score(RUN) == score(RUN, "evaluation.resume=best") == after
    assert score(RUN, f"evaluation.resume={RUN}/model/best_of_step_4") == before
    branch = train(f"train.checkpoint.resume={RUN}/model/model_epoch_1_minibatch_4", "train.epochs=3").folder
    assert branch.name == "version_1" and (branch / "code/by_name.py").read_text() == "FACTOR = 3"


def test_a_new_comment_does_not_restart_best():
    train()
    edit("late.py", "SHIFT = 0.5", "# Added to each output.\nSHIFT = (0.5)\n")
    train(AUTO, "train.epochs=3")
    assert "late.py was edited" in log(RUN)
    assert saved(RUN) == ["best", "final", "model_epoch_1_minibatch_4"]


def test_a_resume_can_keep_the_saved_code():
    straight = train("train.epochs=3", "name=straight").folder
    train()
    edit("late.py")
    train(AUTO, "train.epochs=3", code="saved")
    assert same(weights(RUN), weights(straight))


def test_a_class_that_was_added_since_scores_the_saved_model(capsys):
    scores = train().scores
    edit("model.py")
    edit("model.py", "class Net", "class Test(Data): pass\nclass Net")
    assert score("e.yaml", "validation.data_loaders.dev.dataset=Test") == scores
    assert "today's code is used for Test" in capsys.readouterr().err


def test_what_the_saved_code_cannot_do_is_refused_with_the_way_out():
    train()
    edit("model.py", "class Net", "class Test(Data): pass\nclass Net")
    edit("model.py", "__init__(self):", "__init__(self, width: int = 1):")
    with pytest.raises(labrig.InputError, match=r"(?s)width.*model\.py has changed.*--code current"):
        score("e.yaml", "structure.builder.model.width=1")
    with pytest.raises(labrig.InputError, match="both saved code and today's Test"):
        train("train.data_loader.dataset=Test", file=RUN)
    with pytest.raises(labrig.InputError, match=r"different code in model\.py"):
        score("e.yaml", "name=other", f"evaluation.resume={RUN}")
    (RUN / "code/late.py").write_text("SHIFT = 1")
    with pytest.raises(labrig.InputError, match="own copy is missing or was edited"):
        score(RUN)


def test_a_run_without_a_record_uses_the_code_that_it_has():
    scores = train().scores
    drop_record(RUN)
    (RUN / "code/late.py").unlink()  # Earlier releases missed an import that had not run yet.
    edit("layers/base.py")
    assert score(RUN) == scores
    train(AUTO, "train.epochs=3")
    first, second = records_of(RUN)
    assert first == MadeFrom() and second.code and "was edited" not in log(RUN)
    assert score(RUN, f"evaluation.resume={RUN}/model/model_epoch_1_minibatch_4") == scores


def test_edits_since_a_run_without_a_record_keep_scores_apart():
    train()
    drop_record(RUN)
    assert ChangeFinder().changes_since(RUN, lambda: ExperimentConfig("e.yaml")) == []
    edit("late.py")
    assert ChangeFinder().changes_since(RUN, lambda: ExperimentConfig("e.yaml")) == ["late.py"]
    train("seed=1")
    assert "The code differs in late.py" in command("compare", RUN.parent).stdout
    train(f"train.checkpoint.resume={RUN}", "train.epochs=3")
    assert "best_of_step_4" in saved(RUN)


def test_a_notebooks_classes_are_saved(monkeypatch):
    cell = "import torch\nclass Loss(torch.nn.MSELoss):\n    def extra(self):\n        return 1\n"
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), vars(notebook))
    labrig.load("e.yaml", {"structure.builder.loss": notebook.Loss()}).train()
    assert "def extra" in (RUN / "code/__main__/Loss.py").read_text()
