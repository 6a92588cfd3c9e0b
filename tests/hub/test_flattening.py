"""Texts that transformers' collator joins into one row."""

import pytest
import torch

import labrig

pytestmark = pytest.mark.xdist_group("hub")

ROWS = [{"input_ids": ids} for ids in ([5, 6, 7, 8], [9, 4, 3], [10, 11, 5, 7, 6])]
SIZES = {"vocab_size": 12, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def build(family, **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, intermediate_size=32, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def first_loss(model, **options):
    import transformers

    collator = transformers.DataCollatorWithFlattening(**options)
    experiment = {
        "structure": {"builder": {"model": model, "call": "keywords"}},
        "train": {
            "data_loader": {"dataset": ROWS, "batch_size": 3, "collect_fn": collator},
            "scheduler": {"optimizer": "SGD", "optimizer_args": {"lr": 0.1}},
            "checkpoint": {"resume": None},
            "steps": 1,
        },
    }
    return labrig.load(experiment).train().history[0]["loss"]


def test_joined_texts_train_as_they_would_alone(project):
    model = build("llama")
    texts = [torch.tensor([row["input_ids"]]) for row in ROWS]
    total = sum(model(text, labels=text).loss.item() * (text.numel() - 1) for text in texts)
    assert first_loss(model) == pytest.approx(total / 9, abs=1e-6)


def test_a_model_that_mixes_joined_texts_is_refused(project):
    with pytest.raises(labrig.InputError, match="BloomForCausalLM did not keep them apart"):
        first_loss(build("bloom"))
    with pytest.raises(labrig.InputError, match="LlamaForCausalLM did not keep them apart"):
        first_loss(build("llama"), return_position_ids=False)


def test_positions_that_are_not_the_models_are_refused(project):
    with pytest.raises(labrig.InputError, match="position_ids_start"):
        first_loss(build("gpt2"), position_ids_start=2)
