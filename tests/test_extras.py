"""What is said when an optional library is missing."""

import sys

import pytest

from tests.support import only_mistake, train, write

USES = {
    "transformers": "structure.builder.model={class: transformers.AutoModel.from_pretrained}",
    "peft": "structure.builder.model={class: peft.get_peft_model}",
    "datasets": "train.data_loader.dataset={class: datasets.load_dataset, path: csv}",
    "torchmetrics": "structure.measurer=torchmetrics.MeanSquaredError",
    "mlflow": "logger.writers=[MLflowWriter]",
}


@pytest.fixture
def without_extras(project, monkeypatch):
    for library in USES:
        monkeypatch.setitem(sys.modules, library, None)  # importing it now fails


@pytest.mark.parametrize("library", USES)
def test_the_check_names_the_install_command(without_extras, library):
    assert f"run `pip install {library}`" in only_mistake("points.yaml", USES[library])


def test_so_does_a_package_entry_and_an_import_in_the_users_code(without_extras):
    write("named.yaml", "package: [torchmetrics]")
    assert "run `pip install torchmetrics`" in only_mistake(["points.yaml", "named.yaml"])
    write("own.py", "import peft")
    with pytest.raises(ImportError, match="run `pip install peft`"):
        train(file=["points.yaml", {"package": ["./own.py"]}])


def test_training_needs_none_of_them(without_extras):
    assert train("train.steps=1").status == "finished"
