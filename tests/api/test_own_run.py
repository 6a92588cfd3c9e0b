"""A script or a notebook continues the run that has its data and its model, and no other."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Subset

import labrig
from experiment.provenance import objects
from tests.api.test_dicts import StopAt, experiment, net, pairs
from tests.support import assert_same_run, resumed_at, write

pytestmark = pytest.mark.usefixtures("project")
HOME = Path("workspace/run")


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale = scale

    def forward(self, inputs):
        return super().forward(inputs) * self.scale


class Lines:
    def __init__(self, file: str):
        self.values = [float(word) for word in Path(file).read_text().split()]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return torch.full((2,), self.values[index]), index % 2


def seeded(seed, build, *arguments):
    torch.manual_seed(seed)
    return build(*arguments)


def with_loss(weight):
    def loss(logits, labels):
        return nn.functional.cross_entropy(logits, labels) * weight

    return {"model": net(), "loss": loss}


LOOPS = {
    "folds": lambda n: experiment(dataset=Subset(pairs(96), [i for i in range(96) if i % 3 != n])),
    "seeds": lambda n: experiment(seeded(n, nn.Linear, 2, 2)),
    "attributes": lambda n: experiment(seeded(0, Scaled, n + 1)),
    "closures": lambda n: experiment() | {"structure": {"builder": with_loss(n + 1)}},
}


def fit(settings, stop=None, **checkpoint):
    if checkpoint:
        settings["train"]["checkpoint"] = checkpoint
    return labrig.load(settings | {"hooks": [StopAt(stop)]}).train()


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("checkpoint", [{}, {"resume": "auto"}], ids=["by itself", "auto"])
def test_each_turn_of_a_loop_finds_its_own_run(loop, checkpoint):
    for turn in range(2):
        assert fit(LOOPS[loop](turn), stop=3 + turn, **checkpoint).folder.name == f"version_{turn}"
    for turn in range(2):
        assert fit(LOOPS[loop](turn), **checkpoint).folder.name == f"version_{turn}"
        assert resumed_at(HOME / f"version_{turn}") == [3 + turn]
    assert_same_run(HOME / "version_0", fit(LOOPS[loop](0), resume=None).folder)


def test_changed_files_start_a_new_version_and_the_run_can_still_be_named(capsys):
    def settings():
        return experiment(dataset={"class": Lines, "file": "lines.txt"})

    write("lines.txt", "1 2 " * 32)
    fit(settings(), stop=3)
    write("lines.txt", "1 3 " * 32)
    assert fit(settings()).folder.name == "version_1"
    assert "version_0 is not continued, since the data of train differs" in capsys.readouterr().err
    assert resumed_at(fit(settings(), resume=str(HOME / "version_0")).folder) == [3]


def start_script_again():
    torch.seed()
    objects.weights_by_record.clear()


def wide():
    return nn.Sequential(nn.Linear(2, 64), nn.LayerNorm(64), nn.Linear(64, 2))


@pytest.mark.parametrize("build", [lambda: nn.Linear(2, 2), wide])
def test_a_model_that_was_never_seeded_resumes(build):
    for stop in (3, None):
        start_script_again()
        result = fit(experiment(build()), stop)
    assert resumed_at(result.folder) == [3]


def test_each_unseeded_model_of_a_loop_has_a_run_of_its_own():
    for stop in (3, 5):
        start_script_again()
        assert {fit(experiment(wide()), stop).folder.name for _ in range(2)} == {"version_0", "version_1"}
    assert resumed_at(HOME / "version_0") == resumed_at(HOME / "version_1") == [3]


@pytest.mark.parametrize(
    "change", [lambda values: values + 0.001 * torch.randn_like(values), torch.ones_like]
)
def test_unseeded_models_from_two_files_are_not_taken_for_each_other(change):
    first = wide().state_dict()
    for number, state in enumerate([first, first | {"2.weight": change(first["2.weight"])}]):
        start_script_again()
        model = wide()
        model.load_state_dict(state)
        assert fit(experiment(model), stop=3).folder.name == f"version_{number}"


def test_deep_models_that_differ_in_one_tensor_are_not_taken_for_each_other():
    for number in range(2):
        model = seeded(0, lambda: nn.Sequential(*(nn.Linear(2, 2) for _ in range(17))))
        nn.init.constant_(model[-1].bias, number)
        assert fit(experiment(model), stop=3).folder.name == f"version_{number}"


def test_a_notebook_goes_on_with_the_objects_that_the_run_has_changed():
    class Counting(Scaled):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            return super().forward(inputs)

    model, dataset = seeded(0, Counting, 1), pairs()
    for stop in (3, 5, None):
        fit(experiment(model, dataset), stop)
    fit(experiment(model, dataset, epochs=3), resume="auto")
    assert resumed_at(HOME / "version_0") == [3, 5, 16]

    assert fit(experiment(model, dataset, epochs=3), stop=2).folder.name == "version_1"
    assert resumed_at(fit(experiment(model, dataset, epochs=3), stop=4).folder) == [2]
    model.reset_parameters()
    model.scale = 2
    assert fit(experiment(model, dataset, epochs=3)).folder.name == "version_2"


def test_runs_from_two_parents_are_not_taken_for_each_other():
    for turn in range(2):
        torch.save(seeded(turn, nn.Linear, 2, 2).state_dict(), f"{turn}.pt")
    for stop in (3, None):
        for turn in range(2):
            result = fit(experiment(seeded(5, nn.Linear, 2, 2)), stop, resume="auto", weights=f"{turn}.pt")
            assert result.folder.name == f"version_{turn}"
