"""Values that torch's code takes, although its annotations leave them out."""

from experiment.config import ExperimentConfig
from tests.support import only_mistake, train

DATASET = "train.data_loader.dataset"


def test_torchs_wrappers_take_any_dataset_and_nothing_else(project):
    subset = "{class: torch.utils.data.Subset, dataset: ^points, indices: [0, 1, 2]}"
    joined = f"{{class: torch.utils.data.ConcatDataset, datasets: [{subset}, {{class: Points, size: 5}}]}}"
    assert train(f"{DATASET}={joined}").step == 3
    model = subset.replace("^points", "{class: Net, width: 2}")
    assert "Net is a model" in only_mistake("points.yaml", f"{DATASET}={model}")


def test_unchecked_lifts_only_a_librarys_annotation(project):
    model = "structure.builder={model: torch.nn.Identity, loss: {class: torch.nn.MultiMarginLoss, p: 1.5}}"
    assert "whole number" in only_mistake("points.yaml", model)
    config = ExperimentConfig("points.yaml", [model, "unchecked=[p]"])
    assert config.settings.structure.builder.arguments["loss"].arguments == {"p": 1.5}
    assert "whole number" in only_mistake("points.yaml", "train.epochs=1.5", "unchecked=[epochs]")
