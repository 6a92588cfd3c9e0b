"""A run records its data, and a resume says what has changed in it."""

import json
from pathlib import Path

import pytest

import labrig
from concern.errors import InputError
from experiment.provenance.differences import Basis
from experiment.provenance.record import MadeFrom, records_of
from experiment.workflows.run_data import read_manifest
from tests.support import AUTO, checkpoint, column, command, log, saved, write

RUN = Path("workspace/e/version_0")
PARTS = """
    import enum
    from collections.abc import Callable
    from pathlib import Path

    import torch

    class Rows:
        def __init__(self, file: str):
            self.rows = [tuple(map(float, line.split())) for line in Path(file).read_text().splitlines()]
        def __len__(self):
            return len(self.rows)
        def __getitem__(self, index):
            return tuple(torch.tensor([value]) for value in self.rows[index])

    Sign = enum.Enum("Sign", {"PLUS": 1, "MINUS": -1})
    def half(value): return value / 2
    def twice(value): return value * 2

    class Changed(Rows):
        def __init__(self, file: str, function: Callable, sign: Sign):
            super().__init__(file)
            self.rows = [(function(x), y * sign.value) for x, y in self.rows]

    class Scaled:
        higher_is_better = False
        def __init__(self, scale: float):
            self.scale = scale
        def validate_measure(self, batch, output):
            return (output - batch[1]).abs().sum().item()
        def gather_measure(self, raws, logger):
            return {"error": self.scale * sum(raws)}

    class Line(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
"""
EXPERIMENT = """
    package: [./rows.py]
    structure: {builder: {model: Line, loss: MSELoss}}
    train:
      data_loader: {dataset: {class: Rows, file: train.txt}, batch_size: 10}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 0.05}}
      epochs: 2
    validation:
      data_loaders: {dev: {dataset: {class: Rows, file: dev.txt}, batch_size: 8}}
      interval: 1 epoch
"""


def write_rows(name, numbers, shift=0):
    write(name, "".join(f"{number / 32} {number / 16 + shift}\n" for number in numbers))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("rows.py", PARTS)
    write("e.yaml", EXPERIMENT)
    write_rows("train.txt", range(20))
    write_rows("dev.txt", range(17, 37))


def train(*overrides):
    return labrig.load("e.yaml", overrides).train()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_records_its_data_and_a_resume_says_what_changed(processes):
    command("train", "e.yaml", "--nproc", processes)
    first = json.loads((RUN / "run.json").read_text())["made_from"]["data"]
    assert first["train"]["samples"] == 20
    assert first["validation.dev"]["in_training"] == {"count": 3, "exact": True}
    assert "validation.dev: 3 of" in log(RUN)
    assert MadeFrom.read(checkpoint(RUN / "model/final")).data == first

    write_rows("train.txt", range(22))
    command("train", "e.yaml", "--nproc", processes, "--resume", "auto", "--epochs", 3)
    assert "the data of train: it has 22 samples and had 20" in log(RUN)
    assert "the data of validation" not in log(RUN)
    before, after = records_of(RUN)
    assert before.data == first and after.changed_data(before) == ["train"]
    assert read_manifest(RUN).loaders["train"].digest == after.data["train"]["digest"]


def split(part, seed=0):
    whole = {"class": "Rows", "file": "train.txt"}
    return {"class": "SplitDataset", "dataset": whole, "part": part, "held_out": 0.25, "seed": seed}


def test_a_resume_keeps_the_members_of_a_split_that_has_grown():
    sides = {
        "train.data_loader.dataset": split("rest"),
        "validation.data_loaders.dev.dataset": split("held_out"),
    }
    labrig.load("e.yaml", sides).train()
    write_rows("train.txt", range(-20, 20))
    labrig.load("e.yaml", sides | {"train.checkpoint.resume": "auto", "train.epochs": 3}).train()
    before, after = records_of(RUN)
    assert after.data["validation.dev"] == before.data["validation.dev"]
    assert after.data["train"]["samples"] == 35


def test_sides_of_two_splits_are_refused():
    sides = {
        "train.data_loader.dataset": split("rest"),
        "validation.data_loaders.dev.dataset": split("held_out", seed=1),
    }
    with pytest.raises(InputError, match="`seed`"):
        labrig.load("e.yaml", sides).train()
    assert not RUN.exists()


def test_a_change_is_told_from_the_checkpoint_and_not_from_a_later_start():
    train("train.model_saver.save_interval=2")
    write_rows("train.txt", range(22))
    train(AUTO, "train.epochs=3")
    again = train(f"train.checkpoint.resume={RUN}/model/model_epoch_0_minibatch_2")
    assert "the data of train: its contents changed" in log(again.folder)


def best_of(run):
    return json.loads((run / "run.json").read_text())["best"]


@pytest.mark.parametrize("change", ["file", "setting", "after a start without validation"])
def test_best_starts_afresh_on_other_validation_data(change):
    train()
    overrides = []
    if change == "setting":
        write_rows("hard.txt", range(17, 37), shift=50)
        overrides = ["validation.data_loaders.dev.dataset.file=hard.txt"]
    else:
        write_rows("dev.txt", range(17, 37), shift=50)
    if change.startswith("after"):
        train(AUTO, "train.epochs=3", "validation.enabled=false")
    result = train(AUTO, "train.epochs=5", *overrides)
    assert best_of(RUN)["value"] == min(loss for loss in column(result, "loss", "dev") if loss > 1000)
    assert checkpoint(RUN / "model/best")["progress"]["step"] == 10
    assert checkpoint(RUN / "model/best_of_step_4")["scores"]["dev"]["loss"] < 1000


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], "structure.builder.loss=L1Loss"),
        (["structure.measurer={class: Scaled, scale: 1}"], "structure.measurer.scale=-1"),
    ],
)
def test_best_starts_afresh_if_the_score_is_measured_otherwise(before, after):
    train(*before)
    train(*before, after, AUTO, "train.epochs=3")
    assert "best_of_step_4" in saved(RUN)


def test_validation_samples_that_the_parent_trained_on_are_counted():
    train()
    write_rows("train.txt", range(50, 70))
    child = train(f"train.checkpoint.weights={RUN}").folder
    assert f"compared with the parent run {RUN}: 3 of its 20 samples are in" in log(child)


def test_a_function_or_an_enum_is_a_setting_that_explains_other_data():
    dataset = "train.data_loader.dataset={class: Changed, file: train.txt, function: %s, sign: %s}"
    runs = [train(dataset % values).folder for values in (("half", 1), ("twice", 1), ("half", -1))]
    first, *others = (Basis.of_start(records_of(run)[0]) for run in runs)
    for other in others:
        assert other.data["train"].digest != first.data["train"].digest
        assert not list(other.changes_since(first))


def test_best_stays_if_the_validation_data_only_moves_or_other_data_changes():
    train()
    before = best_of(RUN)
    Path("dev.txt").rename("moved.txt")
    write_rows("train.txt", range(20), shift=50)
    dev = "validation.data_loaders.dev"
    train(AUTO, "train.epochs=3", f"{dev}.dataset.file=moved.txt", f"{dev}.batch_size=4")
    assert best_of(RUN) == before and not any(name.startswith("best_of") for name in saved(RUN))


def test_best_starts_afresh_if_a_setting_changes_data_that_has_no_fingerprint():
    with Path("rows.py").open("a") as file:
        file.write("class Flow(torch.utils.data.IterableDataset):\n")
        file.write("    def __init__(self, shift: int = 0): self.shift = shift\n")
        file.write("    def __iter__(self): yield torch.ones(1), torch.ones(1) * 2 + self.shift\n")
    train("validation.data_loaders.dev.dataset={class: Flow}")
    train(AUTO, "train.epochs=3", "validation.data_loaders.dev.dataset={class: Flow, shift: 50}")
    assert best_of(RUN)["step"] == 6


def test_early_stopping_does_not_compare_with_other_validation_data():
    train("train.early_stopping={patience: 1}")
    write_rows("dev.txt", range(17, 37), shift=50)
    result = train(AUTO, "train.epochs=4", "train.early_stopping={patience: 1}")
    assert (result.step, result.stopped_by) == (8, None)


@pytest.mark.parametrize(
    "schedule",
    [
        "{class: ReduceOnPlateau, patience: 2, factor: 0.5, min_delta: 1000}",
        "{class: ReduceLROnPlateau, patience: 1, factor: 0.5, threshold: 1000, threshold_mode: abs}",
    ],
)
def test_a_plateau_schedule_keeps_its_rate_and_counts_afresh_on_other_validation_data(schedule):
    """No gain counts here, so the rate is halved at the third validation, and then at every second."""
    settings = [f"train.scheduler.learning_rate={schedule}", "logger.log_interval=2"]
    train(*settings, "train.epochs=4")
    write_rows("dev.txt", range(17, 37), shift=1)
    train(AUTO, *settings, "train.epochs=6")
    result = train(AUTO, *settings, "train.epochs=8")
    assert column(result, "lr") == pytest.approx([0.05] * 3 + [0.025] * 4 + [0.0125])
