"""Experiments that come from Python: a dict in place of a file, with classes and ready-made objects in it."""

import functools
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import TensorDataset

import labrig
from concern.logger import Logger
from data.loading.loader import DataLoader
from experiment.config import ExperimentConfig
from tests.support import RUN, assert_same_run, command, mistakes, resumed_at, same, train, weights, write

pytestmark = pytest.mark.usefixtures("project")


def net(width=8, dropout=0.2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 2))


def pairs(size=64):
    points = torch.randn(size, 2, generator=torch.Generator().manual_seed(1))
    return TensorDataset(points, (points.sum(1) > 0).long())


def experiment(model=None, dataset=None, **train):
    return {
        "name": "run",
        "structure": {"builder": {"model": model or net(), "loss": nn.CrossEntropyLoss()}},
        "train": {
            "data_loader": {"dataset": dataset or pairs(), "batch_size": 8},
            "scheduler": {"optimizer": "Adam", "optimizer_args": {"lr": 0.01}},
            "epochs": 2,
            **train,
        },
    }


SMOOTHED = nn.CrossEntropyLoss(label_smoothing=0.1)


class StopAt:
    def __init__(self, step):
        self.step = step

    def after_step(self, trainer):
        if trainer.step == self.step:
            os.kill(os.getpid(), signal.SIGUSR1)


def test_a_dict_trains_as_its_file_does():
    from_dict = labrig.load(yaml.safe_load(Path("points.yaml").read_text()), {"name": "dict"}).train()
    assert_same_run(from_dict.folder, train().folder)
    assert (from_dict.folder / "config.yaml").read_text().replace("name: dict\n", "") == (
        (RUN / "config.yaml").read_text().replace("name: points\nseed", "seed").removesuffix("name: points\n")
    )


def test_a_dict_may_import_a_file():
    result = labrig.load({"import": ["points.yaml"], "train": {"epochs": 1}}).train()
    assert same(weights(result.folder), weights(train("train.epochs=1").folder))


def test_the_ready_made_model_itself_is_trained_and_recorded():
    model = net()
    result = labrig.load(experiment(model)).train()
    assert same(model.state_dict(), weights(result.folder))
    assert not same(model.state_dict(), net().state_dict())
    saved = yaml.safe_load((result.folder / "config.yaml").read_text())["structure"]["builder"]["model"]
    assert (saved["class"], saved["ready_made"]) == ("torch.nn.modules.container.Sequential", True)


def test_every_way_to_give_a_component_has_the_same_result():
    def trained(overrides, model=None):
        return weights(labrig.load(experiment(model), overrides).train().folder)

    expected, model = trained({}), net()
    no_arguments = {"train.scheduler.optimizer_args": None}
    ways = [
        {"train.scheduler.optimizer": torch.optim.Adam, "train.scheduler.optimizer_args.lr": 0.01},
        {"train.scheduler": {"optimizer": functools.partial(torch.optim.Adam, lr=0.01)}} | no_arguments,
        {"structure.builder.loss": nn.functional.cross_entropy},
        {"structure.builder.loss": {"class": nn.CrossEntropyLoss, "weight": torch.ones(2)}},
        {"structure.builder.loss": {"class": nn.CrossEntropyLoss, "weight": np.ones(2)}},
        {"train.data_loader.dataset": list(pairs())},
        {
            "train.data_loader": DataLoader(dataset=pairs(), batch_size=8),
            "logger": Logger(log_dir=Path("far")),
        },
        {"trainer": labrig.Trainer(), "train.epochs": np.int64(2)},
    ]
    for overrides in ways:
        assert same(trained(overrides), expected), overrides
    assert Path("far/run/version_0").is_dir()
    ready = {"train.scheduler.optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}
    assert same(trained(ready | no_arguments, model), expected)


def test_all_mistakes_of_a_dict_are_reported_at_once():
    wrong = experiment(epochs="ten", acumulate=2)
    wrong["structure"]["measurer"] = pairs()
    wrong["train"]["data_loader"] = torch.utils.data.DataLoader(pairs())
    found = {".".join(one.path): str(one) for one in mistakes(wrong)}
    assert found["train.epochs"].splitlines()[:3] == [
        "the dict: train.epochs: expected a whole number (above 0), found `ten`",
        "      | 'epochs': 'ten'",
        "      |           ^",
    ]
    assert "did you mean `accumulate`" in found["train.acumulate"]
    assert "expected a measurer, but TensorDataset is a dataset" in found["structure.measurer"]
    assert "give a dict of its arguments" in found["train.data_loader"]
    assert len(found) == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"structure.builder.model.width": 3}, "a ready-made Sequential is already built"),
        ({"structure.builder.model_args": {"width": 3}}, "a ready-made Sequential is already built"),
        ({"structure.builder.loss": None}, "Sequential.forward takes no `training`"),
        ({"train.epochs": object()}, "found a ready-made object"),
        ({"train.scheduler.optimizer": torch.optim.SGD(net().parameters())}, "that are not the model's"),
    ],
)
def test_a_ready_made_object_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(labrig.InputError, match=message):
        labrig.load(experiment(), overrides).train()
    assert not Path("workspace").exists()


SCRIPT = """
    import os, signal, torch, labrig

    class Counter:
        count = 0
        def after_step(self, trainer):
            self.count += 1
            trainer.record("count", self.count)
            if str(trainer.step) == os.environ.get("KILL_AT"):
                os.kill(os.getpid(), signal.SIGKILL)
        def state_dict(self): return {"count": self.count}
        def load_state_dict(self, state): self.count = state["count"]

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    data = torch.utils.data.TensorDataset(torch.randn(64, 2), torch.randn(64, 1))
    labrig.load({
        "structure": {"builder": {"model": net, "loss": torch.nn.MSELoss()}},
        "train": {
            "data_loader": {"dataset": data, "batch_size": 8},
            "scheduler": {"optimizer": torch.optim.Adam},
            "model_saver": {"save_interval": 5},
            "epochs": 2,
        },
        "hooks": [Counter()],
    }).train()
"""


def test_running_a_killed_script_again_resumes_it():
    script, home = write("fit.py", SCRIPT), Path("workspace/fit")
    command(program=[str(script)], env={"KILL_AT": "12"}, status=-signal.SIGKILL)
    command(script, program=[sys.executable])
    assert resumed_at(home / "version_0") == [10]
    assert (home / "version_0/code/fit.py").read_text() == script.read_text()

    command(program=[str(script)])  # that run has finished, so this is a new and straight one
    assert_same_run(home / "version_0", home / "version_1")
    told = command("eval", home / "version_0", status=2).stderr
    assert "structure.builder.model: this came ready-made from a Python script" in told


@pytest.mark.parametrize(
    "changed",
    [
        lambda: experiment(net(dropout=0.5)),
        lambda: experiment(dataset=pairs(72)),
        lambda: experiment(dataset=TensorDataset(-pairs().tensors[0], pairs().tensors[1])),
        lambda: experiment() | {"structure": {"builder": {"model": net(), "loss": SMOOTHED}}},
        lambda: experiment(clip_norm=1),
        lambda: experiment(checkpoint={"resume": None}),
    ],
    ids=["model", "data", "values", "loss", "setting", "asked"],
)
def test_a_changed_script_starts_a_new_version(changed):
    stopped = labrig.load(experiment() | {"hooks": [StopAt(3)]}).train()
    result = labrig.load(changed() | {"hooks": [StopAt(None)]}).train()
    assert (stopped.status, result.folder.name) == ("stopped", "version_1")
    assert "resumed" not in json.loads((result.folder / "run.json").read_text())


def test_an_edited_script_starts_a_new_version(monkeypatch, capsys):
    script = write("fit.py", "# the first try")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script.absolute()), raising=False)
    labrig.load(experiment() | {"hooks": [StopAt(3)]}).train()
    assert labrig.load(experiment() | {"hooks": [StopAt(5)]}).train().folder.name == "version_0"
    script.write_text("# mended")
    assert labrig.load(experiment() | {"hooks": [StopAt(None)]}).train().folder.name == "version_1"
    assert "fit.py was edited after" in capsys.readouterr().err


def test_a_saved_run_is_scored_once_its_ready_made_parts_are_given_again():
    scored = experiment() | {"validation": {"data_loaders": {"dev": {"dataset": pairs(), "batch_size": 8}}}}
    loaded = labrig.load(scored)
    result = loaded.train()
    parts = {"structure.builder.model": net(), "structure.builder.loss": {"class": "CrossEntropyLoss"}}
    parts |= {"train.data_loader.dataset": pairs(), "validation.data_loaders.dev.dataset": pairs()}
    assert labrig.load(result.folder, parts).evaluate().scores == loaded.evaluate().scores == result.scores


def test_a_recipe_is_made_from_another_and_the_later_override_wins():
    config = ExperimentConfig("points.yaml", ["train.data_loader.batch_size=4", "seed=3"])
    derived = config.with_overrides({"train": {"data_loader": {"batch_size": 2}}})
    sizes = [one.settings.train.data_loader.batch_size for one in (config, derived)]
    assert (sizes, derived.seed) == ([4, 2], 3)
