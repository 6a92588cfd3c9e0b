"""Later commands on a run load the revision of a hub model that the run was trained with."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import labrig
from tests.support import AUTO, log, write

transformers = pytest.importorskip("transformers")

OLD, NEW = "a" * 40, "b" * 40
RUN = Path("workspace/e/version_0")


@pytest.fixture
def publish(project, tmp_path, monkeypatch):
    """A function that puts a new revision of the model `me/tiny` into an offline cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write(
        "words.py",
        """
        import torch, transformers
        def rows(): return [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 2
        def own(): return transformers.GPT2LMHeadModel.from_pretrained("me/tiny")
        """,
    )
    write(
        "e.yaml",
        """
        package: [./words.py]
        structure:
          builder:
            model:
              class: transformers.GPT2LMHeadModel.from_pretrained
              pretrained_model_name_or_path: me/tiny
            call: keywords
        train: {data_loader: {dataset: {class: rows}, batch_size: 2}, scheduler: {optimizer: SGD}, steps: 1}
        validation: {data_loaders: {dev: {dataset: {class: rows}, batch_size: 2}}}
        """,
    )

    def add_revision(commit, activation):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=8, n_embd=8, n_layer=1, n_head=1, activation_function=activation
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "models--me--tiny/snapshots" / commit)
        write(tmp_path / "models--me--tiny/refs/main", commit)

    add_revision(OLD, "relu")
    return add_revision


def test_the_recorded_revision_is_used_until_another_is_asked_for(publish, tmp_path):
    scores = labrig.load("e.yaml").train().scores
    assert json.loads((RUN / "run.json").read_text())["made_from"]["hub"] == {"me/tiny": OLD}
    publish(NEW, "tanh")
    assert labrig.load("e.yaml").evaluate().scores == labrig.load(RUN).train().scores == scores
    resumed = labrig.load("e.yaml", [AUTO, "version=0", "train.steps=2"]).train()
    assert resumed.module.config.activation_function == "relu"
    labrig.load(RUN, [AUTO, "train.steps=3", "structure.builder.model.revision=main"]).train()
    assert f"me/tiny on the hub: {OLD} → {NEW}" in log(RUN)
    shutil.rmtree(tmp_path / "models--me--tiny/snapshots" / OLD)
    with pytest.raises(OSError, match=f"the run needs revision {OLD} of me/tiny"):
        labrig.load("e.yaml").evaluate()


def test_another_revision_that_the_users_code_loads_is_told(publish, capfd):
    labrig.load("e.yaml", ["structure.builder.model={class: own}"]).train()
    publish(NEW, "tanh")
    labrig.load(RUN).evaluate()
    assert f"the run used revision {OLD} of me/tiny, but your code has loaded {NEW}" in capfd.readouterr().err
